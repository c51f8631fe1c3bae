-- A batch of reads and compare-and-swaps, all with one version.
--
-- ARGV: the marker's stamp; the replication state to insist on, or ''; flags; the channel prefix;
-- a letter for each step; 'stamp', 'version' and each step's field; then for each write the
-- version that it expects ('' for none) and its record ('' to delete).
-- Letters: r reads, w writes, n writes and notifies.
-- Flags: b takes a version even with nothing to write; p publishes records, and not only their keys.
--
-- Returns nil, with nothing done, if the stamp or the replication state differs; the version alone
-- if every step wrote; or else the version and, for each step, 1 if it wrote or what it found.
local hash, replication, flags, steps = KEYS[1], ARGV[2], ARGV[3], ARGV[5]
local count = #steps
local kept = redis.call('HMGET', hash, unpack(ARGV, 6, 7 + count))
local last = tonumber(kept[2])
if kept[1] ~= ARGV[1] or not last then return false end

if replication ~= '' then
  local info = redis.call('INFO', 'replication')
  local _, online = info:gsub('state=online', '')
  if not info:find('role:master', 1, true) or info:match('master_replid:(%x+)') .. online ~= replication then
    return false
  end
end

-- Lua's own formatting keeps only 14 digits.
local version = string.format('%016.0f', last + 1)
local answers, sets, deletes, news = {last + 1}, {'version', version}, {}, {}
local argument, written = 8 + count, 0
for step = 1, count do
  local letter, field, found = steps:sub(step, step), ARGV[7 + step], kept[2 + step]
  answers[1 + step] = found
  if letter ~= 'r' then
    local expected, record = ARGV[argument], ARGV[argument + 1]
    argument = argument + 2
    if (found and found:sub(1, 16)) == (expected ~= '' and expected) then
      local stored = version .. record
      answers[1 + step], written = 1, written + 1
      if record == '' then
        deletes[#deletes + 1] = field
      else
        sets[#sets + 1] = field
        sets[#sets + 1] = stored
      end
      if letter == 'n' then news[field] = flags == 'p' and stored or '' end
    end
  end
end

-- Redis never undoes half a script, and only the first write can fail for lack of memory.
if written > 0 or flags == 'b' then redis.call('HSET', hash, unpack(sets)) end
if deletes[1] then redis.call('HDEL', hash, unpack(deletes)) end
-- A user who may not publish still gets its answer.
for field, message in pairs(news) do redis.pcall('PUBLISH', ARGV[4] .. field, message) end
return written == count and last + 1 or answers
