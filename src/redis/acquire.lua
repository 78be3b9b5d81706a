-- Takes each check's cost from its bucket if all of them fit, and otherwise takes nothing.
--
-- Lua's numbers are doubles, exact up to 2^53. So a count of tokens is a high and a low 32-bit
-- half, a rate is `tokens` in `period` microseconds, and the part of a token that has come back is
-- `progress` out of `period`. So whole tokens are always exact, and only a refill
-- past 2^53 or a change of rate rounds, in the sixteenth digit.
--
-- ARGV[i]: the rate, the burst and the cost for KEYS[i].
-- Reply, for each check: whether it fits, the whole tokens in use, and the progress.
local HALF, BUCKET = 4294967296, '<BdI4I4ddd'
local pack, unpack, floor = struct.pack, struct.unpack, math.floor

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local admitted, buckets = true, {}

for i = 1, #KEYS do
  local tokens, period, burst_low, burst_high, cost_low, cost_high = unpack('<ddI4I4I4I4', ARGV[i])
  local high, low, progress, changed = 0, 0, 0, false
  local stored = redis.call('GET', KEYS[i])
  if stored then
    if #stored ~= 41 or stored:byte() ~= 1 then
      return redis.error_reply('UNREADABLE the bucket is not in format 1')
    end
    local _, at, old_tokens, old_period
    _, at, low, high, progress, old_tokens, old_period = unpack(BUCKET, stored)
    if now > at then
      local credit = progress + (now - at) * old_tokens
      progress = math.fmod(credit, old_period)
      low = low - floor((credit - progress) / old_period + 0.5)
    end
    if high * HALF + low <= 0 then
      high, low, progress = 0, 0, 0
    elseif (high - burst_high) * HALF + (low - burst_low) > 0 then
      high, low, progress, changed = burst_high, burst_low, 0, true
    elseif tokens ~= old_tokens or period ~= old_period then
      progress, changed = progress * period / old_period, true
    else
      -- After the clock was set back, a bucket must not wait for it to catch up.
      changed = now < at
    end
  end
  local fits = (high + cost_high - burst_high) * HALF + (low + cost_low - burst_low) <= 0
  admitted = admitted and fits
  buckets[i] = { high, low, progress, tokens, period, cost_high, cost_low, fits, changed }
end

local reply = ''
for i = 1, #KEYS do
  local bucket = buckets[i]
  local high, low, progress, tokens, period = bucket[1], bucket[2], bucket[3], bucket[4], bucket[5]
  local changed = bucket[9]
  if admitted and bucket[6] + bucket[7] > 0 then
    high, low, changed = high + bucket[6], low + bucket[7], true
  end
  high, low = high + floor(low / HALF), low % HALF
  if changed then
    -- Two more milliseconds cover the rounding here and that of Redis's own clock.
    local full_in = ((high * HALF + low) * period - progress) / tokens / 1000 + 2
    local value = pack(BUCKET, 1, now, low, high, progress, tokens, period)
    redis.call('SET', KEYS[i], value, 'PX', string.format('%d', full_in < 1e15 and full_in or 1e15))
  end
  reply = reply .. pack('<BI4I4d', bucket[8] and 1 or 0, low, high, progress)
end
return reply
