-- One step on one idempotency record. The rules are those of `IdempotencyStore`.
--
-- A record is one string, a head and then the value, which takes far less memory than a hash.
local key, step, token = KEYS[1], ARGV[1], ARGV[2]
local HEAD, TOKEN, MAX_RETIRED = '>BBBI4I8c16Bc0I2c0', 16, 16
local RUNNING, ABANDONED, RELEASED, DONE, DONE_WITHOUT_VALUE = 1, 2, 3, 4, 5
local STATE_NAMES = { 'running', 'abandoned', 'released', 'done', 'done' }

local state, rerun, runs, lease_until, owner, fingerprint, retired, value =
  nil, 0, 0, 0, token, '', '', ''
local stored = redis.call('GET', key)
if stored then
  local is_whole, format, value_start
  is_whole, format, state, rerun, runs, lease_until, owner, fingerprint, retired, value_start =
    pcall(struct.unpack, HEAD, stored)
  if not (is_whole and format == 1 and STATE_NAMES[state]) then
    return redis.error_reply('UNREADABLE the record is not in format 1')
  end
  value = stored:sub(value_start)
end

local is_retired = false
for start = 1, #retired, TOKEN do
  is_retired = is_retired or retired:sub(start, start + TOKEN - 1) == token
end
local held = stored and owner == token and not is_retired

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function reads_as()
  return state == RUNNING and now() >= lease_until and ABANDONED or state
end

local function write(expiry)
  local head = struct.pack(
    HEAD, 1, state, rerun, runs, lease_until, owner, #fingerprint, fingerprint, #retired, retired)
  redis.call('SET', key, head .. value, 'PX', expiry)
end

-- A key whose expiry an operator has removed gives -1, and is kept for a century.
local function remaining_life()
  local millis = redis.call('PTTL', key)
  return millis < 0 and '3153600000000' or string.format('%d', math.max(millis, 1))
end

-- A full Redis stops a script at its first write only, and lets a change of expiry through. So
-- while new keys are refused, work that has already started is still renewed and recorded.
local function update(expiry)
  expiry = expiry or remaining_life()
  redis.call('PEXPIRE', key, expiry)
  write(expiry)
end

local function lease(save)
  lease_until = now() + 1 + ARGV[3]
  save(ARGV[4])
end

local function retire()
  if not is_retired then
    retired = (retired .. token):sub(-TOKEN * MAX_RETIRED)
  end
end

local function record(shown, expires_in)
  expires_in = expires_in or remaining_life()
  return { STATE_NAMES[shown], owner, fingerprint, runs, rerun, expires_in, state == DONE and value }
end

if step == 'claim' then
  local asked, may_rerun = ARGV[5], ARGV[6] == '1'
  if held and state == RUNNING then
    lease(update)
    return record(RUNNING, ARGV[4])
  end
  local shown = reads_as()
  local free = not stored or state == RELEASED
  local takes_over = may_rerun and shown == ABANDONED and owner ~= token
    and (asked == '' or fingerprint == '' or asked == fingerprint)
  if is_retired or not (free or takes_over) then
    return record(shown)
  end
  if free or fingerprint == '' then
    fingerprint = asked
  end
  state, owner, runs, rerun = RUNNING, token, runs + 1, free and 0 or 1
  lease(write)
  return record(RUNNING, ARGV[4])
elseif step == 'complete' then
  if held and (state == RUNNING or state == ABANDONED) then
    state, value = ARGV[4] and DONE or DONE_WITHOUT_VALUE, ARGV[4] or ''
    update(ARGV[3])
  end
  return held and state ~= RELEASED and 1 or 0
elseif step == 'renew' then
  if held and state == RUNNING then
    lease(update)
  end
  return held and 1 or 0
elseif step == 'release' then
  if state == DONE or state == DONE_WITHOUT_VALUE or is_retired then
    return
  end
  retire()
  if held and rerun == 1 then
    state = ABANDONED
  elseif held or not stored then
    state, fingerprint = RELEASED, ''
  end
  local save = stored and update or write
  save(state == RELEASED and ARGV[3])
elseif step == 'abandon' then
  if held and state == RUNNING then
    state = ABANDONED
    update()
  end
elseif step == 'clear' then
  if stored and owner == token and state ~= RELEASED then
    retire()
    state, fingerprint, rerun, value = RELEASED, '', 0, ''
    update(ARGV[3])
  end
elseif step == 'lookup' then
  return stored and record(reads_as())
end
