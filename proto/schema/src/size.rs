//! How large a JSON value is to the validator.

use serde_json::Value;

/// So many bytes of text cost about as much as one more value.
const BYTES_OF_ONE_VALUE: usize = 256;

#[derive(Default)]
pub(super) struct Size {
    pub depth: usize,
    pub values: usize,
    /// Of the texts, and of the path to each value, because the validator keeps a copy of each path.
    pub bytes: usize,
}

impl Size {
    pub fn of(root: &Value) -> Self {
        let mut size = Self::default();
        let mut pending = vec![(root, 1, 0)];
        while let Some((value, depth, path_bytes)) = pending.pop() {
            size.depth = size.depth.max(depth);
            size.values += 1;
            size.bytes += path_bytes;
            match value {
                Value::String(text) => size.bytes += text.len(),
                Value::Array(items) => pending.extend(items.iter().map(|item| (item, depth + 1, path_bytes))),
                Value::Object(fields) => {
                    // An identifier is part of the address of everything below it. Draft 4 calls it `id`.
                    let identifier = fields.get("$id").or_else(|| fields.get("id")).and_then(Value::as_str);
                    let path_bytes = path_bytes + identifier.map_or(0, str::len);
                    pending.extend(fields.iter().map(|(key, field)| (field, depth + 1, path_bytes + key.len())));
                }
                _ => {}
            }
        }
        size
    }

    pub fn weight(&self) -> usize {
        self.values + self.bytes / BYTES_OF_ONE_VALUE
    }
}
