-- What `dlock init` does to an empty Redis, so that starting the test servers needs no build.
if redis.call('EXISTS', KEYS[1]) == 1 then return end
local info = redis.call('INFO', 'server') .. redis.call('INFO', 'replication')
local run_id, start = info:match('run_id:(%x+)'), redis.call('TIME')[1] .. '000000'
local marker = ('{"format":1,"storage_id":"%s","run_id":"%s","replication_id":"%s","epoch_start":%s,'
  .. '"first_use":false,"max_lease_ms":30000,"promised_ms":30000,"replicas":0}')
  :format(run_id, run_id, info:match('master_replid:(%x+)'), start)
redis.call('HSET', KEYS[1], 'stamp', run_id, 'marker', marker, 'version', start)
