-- A shard's heartbeat. It answers 1 while some router holds the lease on its replica.
-- ARGV: the key prefix, the shard's address, its record (empty to leave), the record's life in milliseconds, its replica.
local prefix = ARGV[1]
if ARGV[3] == '' then
  redis.call('DEL', prefix .. 'shard:' .. ARGV[2])
else
  redis.call('SET', prefix .. 'shard:' .. ARGV[2], ARGV[3], 'PX', ARGV[4])
  redis.call('SADD', prefix .. 'shards', ARGV[2])
end
return redis.call('EXISTS', prefix .. 'lease:' .. ARGV[5])
