-- A batch of reads and compare-and-swaps, all with one version.
--
-- ARGV: the marker's stamp; the replication state to insist on, or ''; flags; the channel prefix;
-- a letter for each step; 'stamp', 'version' and each step's field; then for each write the
-- version that it expects, unless it creates, and its record, unless it deletes.
-- Letters: r reads, c creates, u updates, d deletes, and e checks that there is nothing to delete.
-- A capital also notifies.
-- Flags: b takes a version even with nothing to write; p publishes records, and not only their keys.
--
-- Returns nil, with nothing done, if the stamp or the replication state differs; the version alone
-- if every step wrote; or else the version, 0, and for each step 1 if it wrote or what it found.
local ARGV, call, sub = ARGV, redis.call, string.sub
local hash, replication, flags, steps = KEYS[1], ARGV[2], ARGV[3], ARGV[5]
local count = #steps
local answers = call('HMGET', hash, unpack(ARGV, 6, 7 + count))
local last = tonumber(answers[2])
if answers[1] ~= ARGV[1] or not last then return false end

if replication ~= '' then
  local info = call('INFO', 'replication')
  local _, online = info:gsub('state=online', '')
  if not info:find('role:master', 1, true) or info:match('master_replid:(%x+)') .. online ~= replication then
    return false
  end
end

local READ, CREATE, UPDATE, DELETE, CAPITALS_END = 18, 3, 21, 4, 96
-- Lua's own formatting keeps only 14 digits.
local version = string.format('%016.0f', last + 1)
local letters, sets, deletes, news = {string.byte(steps, 1, count)}, {'version', version}, {}, nil
local argument, set, deleted, written = 7 + count, 2, 0, 0
for step = 1, count do
  local letter = letters[step]
  local kind = letter % 32
  if kind ~= READ then
    local found = answers[2 + step]
    local matches = not found
    if kind == UPDATE or kind == DELETE then
      argument = argument + 1
      matches = found and sub(found, 1, 16) == ARGV[argument]
    end
    local stores = kind == CREATE or kind == UPDATE
    if stores then argument = argument + 1 end
    if matches then
      local field, stored = ARGV[7 + step], version
      answers[2 + step], written = 1, written + 1
      if stores then
        stored, set = version .. ARGV[argument], set + 2
        sets[set - 1] = field
        sets[set] = stored
      else
        deleted = deleted + 1
        deletes[deleted] = field
      end
      if letter < CAPITALS_END then
        news = news or {}
        news[field] = flags == 'p' and stored or ''
      end
    end
  end
end

-- Redis never undoes half a script, and only the first write can fail for lack of memory.
if written > 0 or flags == 'b' then call('HSET', hash, unpack(sets, 1, set)) end
if deleted > 0 then call('HDEL', hash, unpack(deletes, 1, deleted)) end
if news then
  -- A user who may not publish still gets its answer.
  for field, message in pairs(news) do redis.pcall('PUBLISH', ARGV[4] .. field, message) end
end
if written == count then return last + 1 end
answers[1], answers[2] = last + 1, 0
return answers
