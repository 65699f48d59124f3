-- Every change to a pool's shared queue, each of them atomic. KEYS[1] is the queue, ARGV[1] names one of the
-- operations below, and ARGV[2] is its arguments as JSON.
--
-- Each entry of the queue is pending from the start: with the consumer WAITING, or with the router that has taken it.
-- So an entry can be inspected before it is taken, and one that is requeued keeps its place.

local queue, GROUP, WAITING = KEYS[1], 'routers', 'waiting'

-- A sorted set of the entries of requests' first jobs, scored by how many jobs their tenant had open. Polls list the
-- lowest too, so a small tenant's job is seen before it reaches the head of the queue.
local firsts = queue .. ':firsts'

local function record(key) return queue .. ':record:' .. key end
local function answer(key) return queue .. ':answer:' .. key end
local function lease(router) return queue .. ':router:' .. router end

local function refresh_ttl(key, seconds)
  redis.call('EXPIRE', record(key), seconds)
  redis.call('EXPIRE', answer(key), seconds)
end

local function enqueue(key)
  local entry = redis.call('XADD', queue, '*', 'key', key)
  redis.pcall('XGROUP', 'CREATE', queue, GROUP, '0')
  redis.call('XREADGROUP', 'GROUP', GROUP, WAITING, 'STREAMS', queue, '>')
  redis.call('HSET', record(key), 'entry', entry)
  return entry
end

local function acknowledge(entry)
  redis.call('XACK', queue, GROUP, entry)
  redis.call('XDEL', queue, entry)
  redis.call('ZREM', firsts, entry)
end

local function dequeue(key)
  local entry = redis.call('HGET', record(key), 'entry')
  if entry then acknowledge(entry) end
  redis.call('HDEL', record(key), 'entry', 'router')
end

local function forget(key)
  dequeue(key)
  redis.call('UNLINK', record(key), answer(key))
end

-- A Redis that evicts keys can drop an answer and keep its record. Such a request is forgotten, so that nobody is given
-- an answer with a gap. Its reader then finishes it without Redis.
local function forget_if_damaged(key)
  local written = tonumber(redis.call('HGET', record(key), 'events') or 0)
  if redis.call('XLEN', answer(key)) < written then forget(key) end
end

-- Likewise, it can drop the queue and keep the records.
local function requeue_if_lost(key)
  local entry, router = unpack(redis.call('HMGET', record(key), 'entry', 'router'))
  if not entry or redis.call('XRANGE', queue, entry, entry)[1] then return end
  if not router or redis.call('EXISTS', lease(router)) == 0 then dequeue(key) end
end

-- Returns the key of the entry's record. An entry that its record no longer points to is deleted.
local function key_of(entry)
  local found = redis.call('XRANGE', queue, entry, entry)[1]
  local key = found and found[2][2]
  if key and redis.call('HGET', record(key), 'entry') == entry then return key end
  acknowledge(entry)
end

local function requeue_jobs_of(router)
  for _, pending in ipairs(redis.call('XPENDING', queue, GROUP, '-', '+', 1000000, router)) do
    local key = key_of(pending[1])
    if key then
      redis.call('XCLAIM', queue, GROUP, WAITING, 0, pending[1], 'JUSTID')
      redis.call('HDEL', record(key), 'router')
    end
  end
  redis.call('XGROUP', 'DELCONSUMER', queue, GROUP, router)
end

-- Removes a final Failed event, so that a retry continues from the event before it.
local function drop_failure(key)
  local last = redis.call('XREVRANGE', answer(key), '+', '-', 'COUNT', 1)[1]
  if not last or not last[2][2]:find('^{"type":"Failed"') then return false end
  local events = redis.call('XRANGE', answer(key), '-', '(' .. last[1])
  redis.call('DEL', answer(key))  -- A stream never accepts an id twice.
  for _, event in ipairs(events) do redis.call('XADD', answer(key), event[1], 'event', event[2][2]) end
  redis.call('HSET', record(key), 'events', #events)
  return redis.call('HDEL', record(key), 'done')
end

local operations = {}

function operations.submit(a)
  forget_if_damaged(a.key)
  local ticket, digest, job, entry, done = unpack(redis.call('HMGET', record(a.key), 'ticket', 'digest', 'job', 'entry', 'done'))
  if job and ticket ~= a.ticket then  -- A resume token comes twice only with a job for newer weights.
    if not a.is_retry then return {'duplicate'} end
    if digest ~= a.digest then return {'other'} end
    redis.call('HSET', record(a.key), 'ticket', a.ticket, 'reader', a.reader)
    if not entry and (not done or drop_failure(a.key)) then enqueue(a.key) end
    refresh_ttl(a.key, a.seconds)
    return {'found', job, redis.call('XLEN', answer(a.key))}
  end
  if a.resumes then return {'unknown'} end
  if redis.call('XLEN', queue) >= a.max_queued then return {'full'} end
  redis.call('HSET', record(a.key), 'job', a.job)  -- first, as a full Redis refuses only a script's first write
  forget(a.key)
  redis.call('HSET', record(a.key), 'job', a.job, 'digest', a.digest, 'ticket', a.ticket, 'reader', a.reader, 'priority', a.priority)
  local added = enqueue(a.key)
  if a.rank then
    redis.call('ZADD', firsts, a.rank, added)
    redis.call('EXPIRE', firsts, a.seconds)
  end
  refresh_ttl(a.key, a.seconds)
  return {'new'}
end

-- Renews the router's lease, requeues the jobs of routers that have none, and lists the head of the queue
-- and the lowest of `firsts`.
function operations.poll(a)
  redis.call('SET', lease(a.router), '', 'PX', a.lease_ms)
  if redis.call('EXISTS', queue) == 0 then return {} end
  for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', queue, GROUP)) do
    local is_gone = consumer[2] ~= WAITING and redis.call('EXISTS', lease(consumer[2])) == 0
    if is_gone and a.takes_over then requeue_jobs_of(consumer[2]) end
  end
  local head, listed = {}, {}
  local function list(entry)
    local key = not listed[entry] and key_of(entry)
    listed[entry] = true
    if not key then return end
    if redis.call('TTL', record(key)) < a.min_ttl then
      dequeue(key)
    elseif redis.call('HEXISTS', record(key), 'router') == 1 then
      redis.call('ZREM', firsts, entry)
    else
      table.insert(head, {entry, key, redis.call('XLEN', answer(key))})
    end
  end
  for _, pending in ipairs(redis.call('XPENDING', queue, GROUP, '-', '+', a.count, WAITING)) do list(pending[1]) end
  for _, entry in ipairs(redis.call('ZRANGE', firsts, 0, a.count - 1)) do list(entry) end
  return head
end

function operations.job(a)
  return redis.call('HGET', record(a.key), 'job')
end

function operations.take(a)
  forget_if_damaged(a.key)
  local entry, router, ended = unpack(redis.call('HMGET', record(a.key), 'entry', 'router', 'ended'))
  if entry ~= a.entry or router then return false end
  redis.call('XCLAIM', queue, GROUP, a.router, 0, entry, 'JUSTID')
  redis.call('HSET', record(a.key), 'router', a.router)
  redis.call('ZREM', firsts, entry)
  return {ended or '[]', redis.call('XRANGE', answer(a.key), '-', '+')}
end

local function append(router, seconds, batch)
  local entry, owner, ended = unpack(redis.call('HMGET', record(batch.key), 'entry', 'router', 'ended'))
  if entry ~= batch.entry or owner ~= router then return false end
  if redis.call('XLEN', answer(batch.key)) ~= batch.position then
    forget(batch.key)
    return false
  end
  for index, event in ipairs(batch.events) do
    -- Redis refuses an id that is not above the last, so no position is ever written twice.
    redis.call('XADD', answer(batch.key), (batch.position + index) .. '-0', 'event', event)
  end
  redis.call('HSET', record(batch.key), 'events', batch.position + #batch.events)
  if batch.done then
    dequeue(batch.key)
    redis.call('HSET', record(batch.key), 'done', 1)
  end
  refresh_ttl(batch.key, seconds)
  return ended or '[]'
end

-- Returns for each batch the choices that its reader has ended, or false if the job is no longer this router's.
function operations.append(a)
  local outcomes = {}
  for index, batch in ipairs(a.batches) do outcomes[index] = append(a.router, a.seconds, batch) end
  return outcomes
end

-- Returns each request's latest reader, or false if it has no record. Only the latest reader's updates apply.
function operations.update_readers(a)
  local latest = {}
  for index, update in ipairs(a.updates) do
    forget_if_damaged(update.key)
    requeue_if_lost(update.key)
    local reader = redis.call('HGET', record(update.key), 'reader')
    latest[index] = reader
    if reader == update.reader then
      if update.action == 'forget' then
        forget(update.key)
      else
        local entry, done = unpack(redis.call('HMGET', record(update.key), 'entry', 'done'))
        if update.action == 'leave' then dequeue(update.key) elseif not entry and not done then enqueue(update.key) end
        redis.call('HSET', record(update.key), 'ended', update.ended)
        refresh_ttl(update.key, update.seconds)
      end
    end
  end
  return latest
end

function operations.release_lease(a)
  return redis.call('UNLINK', lease(a.router))
end

function operations.wake(a)
  redis.call('XADD', a.key, 'MAXLEN', 1, '*', 'ring', '')
  return redis.call('EXPIRE', a.key, a.seconds)
end

return operations[ARGV[1]](cjson.decode(ARGV[2]))
