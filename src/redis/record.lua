-- One step on one idempotency record. The rules are those of `IdempotencyStore`.
local key, step, token = KEYS[1], ARGV[1], ARGV[2]
local TOKEN, MAX_RETIRED = 16, 16

local format, state, owner, fingerprint, runs, rerun, lease_until, retired, value = unpack(
  redis.call('HMGET', key,
    'format', 'state', 'owner', 'fingerprint', 'runs', 'rerun', 'lease_until', 'retired', 'value'))
if format ~= '1' and (format or redis.call('EXISTS', key) == 1) then
  return redis.error_reply('UNREADABLE the record is not in format 1')
end

retired = retired or ''
local is_retired = false
for start = 1, #retired, TOKEN do
  is_retired = is_retired or retired:sub(start, start + TOKEN - 1) == token
end
local held = owner == token and not is_retired

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function lease_for(millis)
  return string.format('%d', now() + 1 + millis)
end

local function reads_as()
  return state == 'running' and now() >= tonumber(lease_until) and 'abandoned' or state
end

local function with_token_retired()
  return is_retired and retired or (retired .. token):sub(-TOKEN * MAX_RETIRED)
end

local function write(expiry, ...)
  redis.call('HSET', key, ...)
  if expiry then
    redis.call('PEXPIRE', key, expiry)
  end
end

-- A full Redis stops a script at its first write only, and lets a deletion through. So while new
-- keys are refused, work that has already started is still renewed and recorded.
local function update(...)
  redis.call('HDEL', key, 'value')
  write(...)
end

local function record(shown)
  return { shown, owner, fingerprint, runs, rerun, redis.call('PTTL', key), value }
end

if step == 'claim' then
  local lease, retention, asked, may_rerun = ARGV[3], ARGV[4], ARGV[5], ARGV[6] == '1'
  if held and state == 'running' then
    update(retention, 'lease_until', lease_for(lease))
    return record(state)
  end
  local shown = reads_as()
  local free = not state or state == 'released'
  local takes_over = may_rerun and shown == 'abandoned' and owner ~= token
    and (asked == '' or fingerprint == '' or asked == fingerprint)
  if is_retired or not (free or takes_over) then
    return record(shown)
  end
  if free or fingerprint == '' then
    fingerprint = asked
  end
  owner, runs, rerun = token, string.format('%d', (runs or 0) + 1), free and '0' or '1'
  write(retention, 'format', '1', 'state', 'running', 'owner', owner, 'fingerprint', fingerprint,
    'runs', runs, 'rerun', rerun, 'lease_until', lease_for(lease))
  return record('running')
elseif step == 'complete' then
  if held and (state == 'running' or state == 'abandoned') then
    if ARGV[4] then
      update(ARGV[3], 'state', 'done', 'value', ARGV[4])
    else
      update(ARGV[3], 'state', 'done')
    end
  end
  return held and state ~= 'released' and 1 or 0
elseif step == 'renew' then
  if held and state == 'running' then
    update(ARGV[4], 'lease_until', lease_for(ARGV[3]))
  end
  return held and 1 or 0
elseif step == 'release' then
  if state == 'done' or is_retired then
    return
  elseif not state then
    write(ARGV[3], 'format', '1', 'state', 'released', 'owner', token, 'fingerprint', '',
      'runs', '0', 'rerun', '0', 'retired', token)
  elseif held and rerun == '1' then
    update(false, 'state', 'abandoned', 'retired', with_token_retired())
  elseif held or state == 'released' then
    update(ARGV[3], 'state', 'released', 'fingerprint', '', 'retired', with_token_retired())
  else
    update(false, 'retired', with_token_retired())
  end
elseif step == 'abandon' then
  if held and state == 'running' then
    update(false, 'state', 'abandoned')
  end
elseif step == 'clear' then
  if owner == token and state ~= 'released' then
    update(ARGV[3], 'state', 'released', 'fingerprint', '', 'rerun', '0',
      'retired', with_token_retired())
  end
elseif step == 'lookup' then
  return state and record(reads_as())
end
