-- One operation on a lock in the format of SET NX PX. It answers 1 if the lock has the owner value,
-- 0 if it is free, and otherwise the value that it has.
local key, operation, owner_value, ms = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local kind = redis.call('TYPE', key).ok
if kind == 'none' then
  return 0
elseif kind ~= 'string' then
  return 'a ' .. kind
end
local value = redis.call('GETRANGE', key, 0, 255)
if operation == 'look' or value ~= owner_value then
  return value
end
if operation == 'release' or redis.call('PTTL', key) < tonumber(ms) then
  -- No time at all deletes the key.
  redis.call('PEXPIRE', key, ms)
end
return 1
