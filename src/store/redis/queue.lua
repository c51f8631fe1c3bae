-- A key's entries as a doubly linked list of fields. The scripts that follow this file use it.
--
-- Positions and versions have 16 digits. An entry is 'e', its position, its version and its claim.
-- The field 'k:<key>' holds a key's only entry. With two or more, it holds 'q' and the first and last
-- positions, and each field 'e:<position>:<key>' holds the positions before and after, then an entry.
local ARGV, hash, call, sub = ARGV, KEYS[1], redis.call, string.sub

-- Lua's own formatting keeps only 14 digits.
local function digits(number) return string.format('%016.0f', number) end

-- Redis never undoes half a script, so nothing is written before this is called. Only the first
-- write can fail for lack of memory, and Lua passes fewer than 8,000 arguments at once.
local function commit(sets, deletes)
  local length = sets and #sets or 0
  for from = 1, length, 4000 do
    call('HSET', hash, unpack(sets, from, from + 3999 < length and from + 3999 or length))
  end
  if deletes[1] then call('HDEL', hash, unpack(deletes)) end
end

-- The queue whose key's field holds `stored`. It loads only the entries that it needs.
-- Once it finds damage, it sets `broken` and changes nothing more.
local function open_queue(field, stored)
  -- The list is a ring through the position ENDS, which comes before the first and after the last.
  local ENDS, NUMBER = '0000000000000000', string.rep('%d', 16)
  local CAPTURE = '(' .. NUMBER .. ')'
  local ends = {before = ENDS, after = ENDS}
  local queue, nodes, changed, has_field = {}, {[ENDS] = ends}, {}, {}

  if stored then
    local only = stored:match('^e' .. CAPTURE .. NUMBER)
    local first, last = stored:match('^q' .. CAPTURE .. CAPTURE .. '$')
    if only and only ~= ENDS then
      nodes[only] = {before = ENDS, after = ENDS, entry = stored}
      ends.after, ends.before = only, only
    elseif first and ENDS < first and first < last then
      ends.after, ends.before = first, last
    else
      queue.broken = true
    end
  end

  function queue.field_of(position) return 'e:' .. position .. sub(field, 2) end

  function queue.is_empty() return ends.after == ENDS end

  function queue.has_several() return ends.after ~= ends.before end

  -- A field outside the ends was left behind when somebody deleted the key's field, and is ignored.
  local function find(position)
    if nodes[position] == nil and ends.after <= position and position <= ends.before then
      local text = call('HMGET', hash, queue.field_of(position))[1]
      local before, after = (text or ''):match('^' .. CAPTURE .. CAPTURE .. 'e' .. position .. NUMBER)
      if before then
        nodes[position], has_field[position] = {before = before, after = after, entry = sub(text, 33)}, true
      elseif text or position == ends.after or position == ends.before then
        queue.broken = true
      end
    end
    return nodes[position]
  end

  -- The position on that side, which must link back. Damage gives ENDS, so that every walk stops.
  local function neighbor(position, side)
    local other = nodes[position][side]
    local node, back, low, high = find(other), 'before', position, other
    if side == 'before' then back, low, high = 'after', other, position end
    if node and node[back] == position and (low < high or high == ENDS) then return other end
    queue.broken = true
    return ENDS
  end

  local function link(before, after)
    nodes[before].after, nodes[after].before = after, before
    changed[before], changed[after] = true, true
  end

  -- Whether the entry that starts with `id` is there.
  function queue.has(id)
    local node = find(sub(id, 2, 17))
    return node and node.entry and sub(node.entry, 1, 33) == id
  end

  -- At most `limit` entries, above `after` and up to `up_to`. If `known` is given, the range has no
  -- positions but those that it lists.
  function queue.read(after, up_to, limit, known)
    local at, entries = ENDS, {}
    if after >= ends.after then
      at = find(after) and after or find(up_to) and up_to
      for position in (known or ''):gmatch(NUMBER) do at = at or find(position) and position end
      if known and not at then return entries end
      at = at or neighbor(ENDS, 'before')
      while at > after do at = neighbor(at, 'before') end
    end
    while at < up_to and #entries < limit do
      at = neighbor(at, 'after')
      if at == ENDS then break end
      if after < at and at <= up_to then entries[#entries + 1] = nodes[at].entry end
    end
    return entries
  end

  function queue.can_append(position)
    if neighbor(ENDS, 'before') >= position then queue.broken = true end
    return not queue.broken
  end

  -- A new entry's version is its position.
  function queue.append(position, claim)
    if not queue.can_append(position) then return end
    nodes[position] = {entry = 'e' .. position .. position .. claim}
    link(ends.before, position)
    link(position, ENDS)
  end

  function queue.update(position, version, claim)
    nodes[position].entry, changed[position] = 'e' .. position .. version .. claim, true
  end

  function queue.remove(position)
    local before, after = neighbor(position, 'before'), neighbor(position, 'after')
    if queue.broken then return end
    link(before, after)
    nodes[position], changed[position] = false, true
  end

  -- Adds the changes to the arguments of `commit`.
  function queue.save(sets, deletes)
    if not next(changed) then return end
    local function set(name, text)
      sets[#sets + 1] = name
      sets[#sets + 1] = text
    end
    for position in pairs(changed) do
      local node = nodes[position]
      if node and node.entry and queue.has_several() then
        set(queue.field_of(position), node.before .. node.after .. node.entry)
      elseif has_field[position] then
        deletes[#deletes + 1] = queue.field_of(position)
      end
    end
    if queue.is_empty() then
      deletes[#deletes + 1] = field
    elseif not queue.has_several() then
      set(field, nodes[ends.after].entry)
    elseif changed[ENDS] then
      set(field, 'q' .. ends.after .. ends.before)
    end
  end

  return queue
end

