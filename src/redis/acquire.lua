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
local call, pack, unpack, count = redis.call, struct.pack, struct.unpack, #KEYS

local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local admitted = true
-- The bucket in hand. The earlier ones wait in a linked list, so that one check makes no table.
local high, low, progress, tokens, period, cost_high, cost_low, fits, changed, earlier

for i = 1, count do
  if i > 1 then
    earlier = { high, low, progress, tokens, period, cost_high, cost_low, fits, changed, earlier }
  end
  local burst_low, burst_high
  tokens, period, burst_low, burst_high, cost_low, cost_high = unpack('<ddI4I4I4I4', ARGV[i])
  high, low, progress, changed = 0, 0, 0, false
  local stored = call('GET', KEYS[i])
  if stored then
    local format, at, old_tokens, old_period
    if #stored == 41 then
      format, at, low, high, progress, old_tokens, old_period = unpack(BUCKET, stored)
    end
    if format ~= 1 then
      return redis.error_reply('UNREADABLE the bucket is not in format 1')
    end
    if now > at then
      local credit = progress + (now - at) * old_tokens
      progress = credit
      if credit >= old_period then
        progress = math.fmod(credit, old_period)
        low = low - math.floor((credit - progress) / old_period + 0.5)
      end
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
  fits = (high + cost_high - burst_high) * HALF + (low + cost_low - burst_low) <= 0
  admitted = admitted and fits
end

local reply = ''
for i = count, 1, -1 do
  if i < count then
    local b = earlier
    high, low, progress, tokens, period = b[1], b[2], b[3], b[4], b[5]
    cost_high, cost_low, fits, changed, earlier = b[6], b[7], b[8], b[9], b[10]
  end
  if admitted and cost_high + cost_low > 0 then
    high, low, changed = high + cost_high, low + cost_low, true
  end
  high, low = high + (low - low % HALF) / HALF, low % HALF
  if changed then
    -- Two more milliseconds cover the rounding here and that of Redis's own clock.
    local full_in = ((high * HALF + low) * period - progress) / tokens / 1000 + 2
    local value = pack(BUCKET, 1, now, low, high, progress, tokens, period)
    call('PSETEX', KEYS[i], string.format('%d', full_in < 1e15 and full_in or 1e15), value)
  end
  reply = pack('<BI4I4d', fits and 1 or 0, low, high, progress) .. reply
end
return reply
