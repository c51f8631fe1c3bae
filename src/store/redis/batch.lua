-- A batch of steps. It follows queue.lua.
--
-- ARGV: the marker's stamp; the replication state to insist on, or ''; a mode; the channel prefix;
-- a letter for each step; a letter for whom each step tells; 'stamp', 'version' and each step's
-- field; then each step's arguments. An id is the first 33 bytes of an entry.
--
--   a  claim         appends, and reads all that is ahead
--   b  after, claim  appends, and reads what is ahead and above `after`
--   u  id, claim     updates
--   m  id, claim     moves to the back
--   d  id            removes
--   r  range         reads: `after`, `up_to` and `limit`, then perhaps 'k' and the known positions
--
-- A capital means that the step is its key's only one, and need tell nobody if the key has no queue.
-- A step tells nobody (n), tells others if the key has other entries (q), or always tells them (a).
-- The mode 'write' takes a version even with nothing to write, and 'list' needs no marker.
--
-- It returns nil, with nothing done, if the stamp or the replication state differs. Otherwise it
-- returns the last version before the batch, the last after it, and an answer for each step: -1 for
-- damage, 0 for a miss, a read's entries, or how far a write's version is above the first number.
-- An append that finds entries ahead gives that number and a list of them. If every answer is 1,
-- the first number is returned alone.
local replication, mode, count = ARGV[2], ARGV[3], #ARGV[5]
local answers = call('HMGET', hash, unpack(ARGV, 7, 8 + count))
local last = tonumber(answers[2])
if mode == 'list' then last = 0 elseif answers[1] ~= ARGV[1] or not last then return false end

if replication ~= '' then
  local info = call('INFO', 'replication')
  local _, online = info:gsub('state=online', '')
  if not info:find('role:master', 1, true) or info:match('master_replid:(%x+)') .. online ~= replication then
    return false
  end
end

local kinds, sets, deletes = {ARGV[5]:byte(1, count)}, {'version', ''}, {}
local argument, set, deleted, version, new_id, others = 9 + count, 2, 0, nil, nil, nil

-- Most steps are on a key that nobody else wants, and need only the key's own field. This loop is
-- most of the server's work, so it names the letters A, D and U by their codes.
for step = 1, count do
  local kind, found = kinds[step], answers[2 + step]
  if kind == 65 and not found then
    if not new_id then
      version = digits(last + 1)
      new_id = 'e' .. version .. version
    end
    sets[set + 1] = ARGV[8 + step]
    sets[set + 2] = new_id .. ARGV[argument]
    set, argument = set + 2, argument + 1
  elseif kind == 68 and found and sub(found, 1, 33) == ARGV[argument] then
    deleted, argument = deleted + 1, argument + 1
    deletes[deleted] = ARGV[8 + step]
  elseif kind == 85 and found and sub(found, 1, 33) == ARGV[argument] then
    version = version or digits(last + 1)
    sets[set + 1] = ARGV[8 + step]
    sets[set + 2] = sub(found, 1, 17) .. version .. ARGV[argument + 1]
    set, argument = set + 2, argument + 2
  else
    others = others or {}
    others[step] = argument
    argument = argument + (sub(ARGV[5], step, step):find('[aAdDrR]') and 1 or 2)
  end
end

if not others then
  -- A removal takes no version.
  sets[2] = version or mode == 'write' and digits(last + 1)
  commit(sets[2] and sets, deletes)
  return last
end
version = version or digits(last + 1)

-- Keys count their new positions separately, so that the version stays behind the clock.
local field, queue, appended, most_appended, news = nil, nil, 0, 1, {}

local function write(kind, first, second, tell)
  local position, is_append = sub(first, 2, 17), kind == 'a' or kind == 'b'
  if not is_append and not queue.has(first) then return 0 end
  local is_queued = queue.has_several() or is_append and not queue.is_empty()
  local answer, message, new_position = 1, 'r' .. position, nil
  if kind == 'u' then
    queue.update(position, version, second)
    message = 'w' .. position .. version
  elseif kind == 'd' then
    queue.remove(position)
  else
    appended = appended + 1
    most_appended = math.max(most_appended, appended)
    answer, new_position = appended, digits(last + appended)
    if is_append then
      local ahead = queue.read(kind == 'a' and digits(0) or first, new_position, math.huge)
      if ahead[1] then answer = {appended, ahead} end
    elseif queue.can_append(new_position) then
      queue.remove(position)
    end
    queue.append(new_position, kind == 'a' and first or second)
  end
  if not queue.broken and (tell == 'a' or tell == 'q' and is_queued) then
    if not is_append then
      news[#news + 1] = {field, message}
      news[#news + 1] = {queue.field_of(position), message}
    end
    if new_position then news[#news + 1] = {field, 'w' .. new_position .. new_position} end
  end
  return answer
end

local function take(step, first, second)
  local kind = sub(ARGV[5], step, step):lower()
  if ARGV[8 + step] ~= field then
    if queue then queue.save(sets, deletes) end
    field, appended = ARGV[8 + step], 0
    queue = open_queue(field, answers[2 + step])
  end
  local answer
  if kind == 'r' then
    local known = #first > 48 and sub(first, 50)
    answer = queue.read(sub(first, 1, 16), sub(first, 17, 32), tonumber(sub(first, 33, 48)), known)
  elseif not queue.broken then
    answer = write(kind, first, second, sub(ARGV[6], step, step))
  end
  return queue.broken and -1 or answer
end

for step = 1, count do
  local at = others[step]
  answers[2 + step] = at and take(step, ARGV[at], ARGV[at + 1]) or 1
end
queue.save(sets, deletes)

sets[2] = digits(last + most_appended)
commit((sets[3] or mode == 'write') and sets, deletes)
-- A user who may not publish still gets its answer.
for _, item in ipairs(news) do redis.pcall('PUBLISH', ARGV[4] .. item[1], item[2]) end
answers[1], answers[2] = last, last + most_appended
return answers
