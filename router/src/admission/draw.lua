-- Draws on one key's two buckets, as `draw` in quota.rs does.
-- ARGV: the limits on requests and tokens (0 is none), the two costs, and 1 if the draw may be refused.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'time')
local seconds = math.max(0, now - (tonumber(stored[3]) or now))
local balances, granted = {}, 1
for at = 1, 2 do
  local limit = tonumber(ARGV[at])
  balances[at] = math.min(limit, (tonumber(stored[at]) or limit) + seconds * limit / 60)
  if ARGV[5] == '1' and balances[at] < math.min(tonumber(ARGV[at + 2]), limit) then granted = 0 end
end
local until_full = 1
for at = 1, 2 do
  local limit = tonumber(ARGV[at])
  if limit > 0 then
    balances[at] = balances[at] - granted * tonumber(ARGV[at + 2])
    until_full = math.max(until_full, math.ceil((limit - balances[at]) * 60 / limit))
  end
end
redis.call('HSET', KEYS[1], 'requests', balances[1], 'tokens', balances[2], 'time', string.format('%.6f', now))
redis.call('EXPIRE', KEYS[1], until_full)
return { granted, tostring(balances[1]), tostring(balances[2]) }
