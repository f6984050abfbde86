# The strict operators and functions of a condition. `strict.rs` calls those that begin with `__`.
# A failure halts, because `try` and `?` would swallow an error. `strict.rs` has the meaning of each exit code.

def __present: if . == null then halt(1) else . end;

def __require_comparable($left; $right):
  if $left == null or $right == null then halt(1)
  elif ($left | type) != ($right | type) then halt(2)
  elif $left | isarray then
    reduce range([$left, $right | length] | min) as $index (.; __require_comparable($left[$index]; $right[$index]))
  elif $left | isobject then
    reduce ($left | keys_unsorted[] | select(in($right))) as $key (.; __require_comparable($left[$key]; $right[$key]))
  elif ($left | isnan) or ($right | isnan) then halt(3)
  else . end;

# A search compares each item of one list with each item of the other.
def __require_searchable($whole; $part):
  if ($whole | isarray) and ($part | isarray) then
    reduce $whole[] as $item (.; reduce $part[] as $wanted (.; __require_searchable($item; $wanted)))
  elif ($whole | isobject) and ($part | isobject) then
    reduce ($part | keys_unsorted[]) as $key (.; __require_searchable($whole[$key]; $part[$key]))
  else __require_comparable($whole; $part) end;

def __require_sortable(key):
  map([key]) as $keys | reduce $keys[] as $key (.; __require_comparable($keys[0]; $key));

def __require_items: reduce .[] as $item (.; if $item == null then halt(1) else . end);
def __require_formattable: if isarray then __require_items else __present end;

def __equal($left; $right): __require_comparable($left; $right) | $left == $right;
def __not_equal($left; $right): __require_comparable($left; $right) | $left != $right;
def __less($left; $right): __require_comparable($left; $right) | $left < $right;
def __less_or_equal($left; $right): __require_comparable($left; $right) | $left <= $right;
def __greater($left; $right): __require_comparable($left; $right) | $left > $right;
def __greater_or_equal($left; $right): __require_comparable($left; $right) | $left >= $right;

def __add($left; $right): ($left | __present) + ($right | __present);
def __subtract($left; $right): __require_searchable($left; $right) | $left - $right;
def __multiply($left; $right): __require_comparable($left; $right) | $left * $right;
def __add_in_place(target; $right): target |= __add(.; $right);

# A definition would call itself by its own name, so jq's functions get a second name first.
def __contains($part): contains($part);
def __indices($part): indices($part);
def __has($key): has($key);
def __length: length;
def __tostring: tostring;
def __tojson: tojson;
def __join($separator): join($separator);
def __sum: add;
def __sort_by(key): sort_by(key);
def __group_by(key): group_by(key);
def __unique_by(key): unique_by(key);
def __min_by(key): min_by(key);
def __max_by(key): max_by(key);

# These compare values.
def contains($part): __require_searchable(.; $part) | __contains($part);
def inside($whole): . as $part | $whole | contains($part);
def indices($part):
  __require_searchable(.; if isarray and ($part | isarray | not) then [$part] else $part end) | __indices($part);
def index($part): indices($part)[0];
def rindex($part): indices($part)[-1];
def has($key): __has($key | __present);
def in($whole): . as $key | $whole | has($key);
def sort_by(key): __require_sortable(key) | __sort_by(key);
def group_by(key): __require_sortable(key) | __group_by(key);
def unique_by(key): __require_sortable(key) | __unique_by(key);
def min_by(key): __require_sortable(key) | __min_by(key);
def max_by(key): __require_sortable(key) | __max_by(key);
def sort: sort_by(.);
def unique: unique_by(.);
def min: min_by(.);
def max: max_by(.);

# These would turn a missing value into a number or a text, which could then be compared.
def length: __present | __length;
def tostring: __present | __tostring;
def tojson: __present | __tojson;
def join($separator): __require_items | __join($separator);
def add: __require_items | __sum;
def add(items): [items] | add;
