-- Swaps the marker if its stamp is the expected one, and lifts the version to at least `floor`.
local expected, stamp, marker, floor = unpack(ARGV)
local kept = redis.call('HMGET', KEYS[1], 'stamp', 'version')
if (kept[1] or '') ~= expected then return 0 end
local version = math.max(tonumber(kept[2]) or 0, tonumber(floor))
redis.call('HSET', KEYS[1], 'stamp', stamp, 'marker', marker, 'version', string.format('%016.0f', version))
return 1
