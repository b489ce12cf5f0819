-- A router's heartbeat: it registers itself, settles its leases and reads the registry, all at once.
-- ARGV: the key prefix, the router's id, its record (empty to leave), a lease's life in milliseconds, and as JSON
-- the leases to `keep` (replica: epoch), to `release` and to `claim`.
local prefix, router, life, wishes = ARGV[1], ARGV[2], tonumber(ARGV[4]), cjson.decode(ARGV[5])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if ARGV[3] == '' then
  redis.call('DEL', prefix .. 'router:' .. router)
else
  redis.call('SET', prefix .. 'router:' .. router, ARGV[3], 'PX', life)
  redis.call('SADD', prefix .. 'routers', router)
end

-- After an outage or a loss of data, a missing lease proves nothing until its holder has had time to write it again.
local since = redis.call('GET', prefix .. 'since') or string.format('%.0f', now)
redis.call('SET', prefix .. 'since', since, 'PX', life)
local settled = now - tonumber(since) >= life / 2

local function holder(replica)
  local lease = redis.call('GET', prefix .. 'lease:' .. replica)
  return lease and cjson.decode(lease).router
end
local function hold(replica, epoch)
  redis.call('SET', prefix .. 'lease:' .. replica, cjson.encode({ router = router, epoch = epoch }), 'PX', life)
  redis.call('SADD', prefix .. 'leases', replica)
end
for _, replica in ipairs(wishes.release) do
  if holder(replica) == router then redis.call('DEL', prefix .. 'lease:' .. replica) end
end
for replica, epoch in pairs(wishes.keep) do
  if (holder(replica) or router) == router then hold(replica, epoch) end
end
-- The clock is the epoch, since a counter would start again with an empty Redis.
for _, replica in ipairs(wishes.claim) do
  if settled and not holder(replica) then hold(replica, time[1] .. string.format('%06d', time[2])) end
end

local function read(kind)
  local found = {}
  for _, id in ipairs(redis.call('SMEMBERS', prefix .. kind .. 's')) do
    local record = redis.call('GET', prefix .. kind .. ':' .. id)
    if record then
      found[#found + 1] = id
      found[#found + 1] = record
    else
      redis.call('SREM', prefix .. kind .. 's', id)
    end
  end
  return found
end
return { settled and 1 or 0, read('router'), read('shard'), read('lease') }
