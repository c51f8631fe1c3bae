-- Reads the marker and the server's identity at one instant.
local kept = redis.call('HMGET', KEYS[1], 'stamp', 'marker', 'version')
local time = redis.call('TIME')
local info = redis.call('INFO', 'server') .. redis.call('INFO', 'replication')
  .. redis.call('INFO', 'memory') .. redis.call('INFO', 'stats')
return {kept[1], kept[2], kept[3], time[1] * 1000000 + time[2], info}
