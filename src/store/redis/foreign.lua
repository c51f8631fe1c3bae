-- One operation on a lock in the format of SET NX PX. It answers {1, ''} if the lock has the owner value,
-- {2, value} if it has another, and {0, ''} if it is free.
local key, operation, owner_value, ms = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
if operation == 'take' and redis.call('SET', key, owner_value, 'NX', 'PX', ms) then
  return {1, ''}
end
local kind = redis.call('TYPE', key).ok
if kind == 'none' then
  return {0, ''}
elseif kind ~= 'string' then
  return {2, 'a ' .. kind}
end
local value = redis.call('GETRANGE', key, 0, 255)
if operation == 'look' or value ~= owner_value then
  return {2, value}
end
if operation == 'release' or redis.call('PTTL', key) < tonumber(ms) then
  -- No time at all deletes the key.
  redis.call('PEXPIRE', key, ms)
end
return {1, ''}
