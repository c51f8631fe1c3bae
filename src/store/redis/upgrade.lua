-- Replaces records in format 1 with entries. It follows queue.lua.
--
-- ARGV: the marker's stamp; then for each record its field, its version, the number of its claims,
-- and those claims. It returns 0, with nothing done, if the stamp differs.
local kept = call('HMGET', hash, 'stamp', 'version')
local last = tonumber(kept[2])
if kept[1] ~= ARGV[1] or not last then return 0 end

local sets, deletes, argument, longest = {'version', ''}, {}, 2, 0
while ARGV[argument] do
  local field, version, count = ARGV[argument], ARGV[argument + 1], tonumber(ARGV[argument + 2])
  -- Another process may have come first. A version that was never given out is damage.
  local found = call('HMGET', hash, field)[1]
  if found and sub(found, 1, 16) == version and tonumber(version) <= last then
    local queue = open_queue(field, false)
    for index = 1, count do queue.append(digits(last + index), ARGV[argument + 2 + index]) end
    queue.save(sets, deletes)
    longest = math.max(longest, count)
  end
  argument = argument + 3 + count
end
sets[2] = digits(last + longest)
if longest > 0 then commit(sets, deletes) end
return 1
