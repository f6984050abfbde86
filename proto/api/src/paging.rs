//! How every list pages: a request has `limit` and `cursor`, and its response has `next_cursor` unless it is the last.
//!
//! A cursor holds the list's name and the sort key of the last item. So an item that is added or removed between two
//! requests makes no other item appear twice or go missing, and any worker can go on from another's cursor.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Serialize, de::DeserializeOwned};
use tonic::Status;

const DEFAULT_PAGE_SIZE: u32 = 100;
pub const MAX_PAGE_SIZE: u32 = 1000;

/// The page that a request asks for.
#[derive(Debug)]
pub struct Page<Key> {
    list: &'static str,
    pub limit: u32,
    /// The key of the last item of the page before.
    pub after: Option<Key>,
}

impl<Key: Serialize + DeserializeOwned> Page<Key> {
    /// An empty cursor counts as none.
    pub fn read(list: &'static str, limit: u32, cursor: Option<&str>) -> Result<Self, Status> {
        Self::read_up_to(list, limit, cursor, MAX_PAGE_SIZE)
    }

    /// Does the same for a list whose pages may have `max_limit` items.
    pub fn read_up_to(list: &'static str, limit: u32, cursor: Option<&str>, max_limit: u32) -> Result<Self, Status> {
        let limit = match limit {
            0 => DEFAULT_PAGE_SIZE,
            _ if limit <= max_limit => limit,
            _ => return Err(Status::invalid_argument(format!("the limit must be from 1 to {max_limit}"))),
        };
        let after = match cursor {
            None | Some("") => None,
            Some(cursor) => Some(key_in(list, cursor).ok_or_else(|| {
                let advice = "the cursor is not one of this list; pass the `next_cursor` of the page before";
                crate::with_code(Status::invalid_argument(advice), "INVALID_CURSOR")
            })?),
        };
        Ok(Self { list, limit, after })
    }

    /// How many rows to read. The one beyond the limit shows that another page follows.
    pub fn fetch_limit(&self) -> u32 {
        self.limit + 1
    }

    /// Cuts the rows that follow the cursor down to the page, and returns them with the next cursor.
    pub fn cut<Row>(&self, mut rows: Vec<Row>, key_of: impl Fn(&Row) -> Key) -> (Vec<Row>, Option<String>) {
        if rows.len() <= self.limit as usize {
            return (rows, None);
        }
        rows.truncate(self.limit as usize);
        let next_cursor = rows.last().map(|last| cursor_after(self.list, &key_of(last)));
        (rows, next_cursor)
    }

    /// Takes the page from a whole list, in the ascending order of its keys. No two rows may have the same key.
    pub fn select<Row>(&self, mut all: Vec<Row>, key_of: impl Fn(&Row) -> Key) -> (Vec<Row>, Option<String>)
    where
        Key: Ord,
    {
        if let Some(after) = &self.after {
            all.retain(|row| key_of(row) > *after);
        }
        all.sort_by_cached_key(&key_of);
        self.cut(all, key_of)
    }
}

/// Makes the cursor of the page that follows the item with this key.
pub fn cursor_after(list: &str, key: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(crate::to_json(&(list, key)))
}

fn key_in<Key: DeserializeOwned>(list: &str, cursor: &str) -> Option<Key> {
    let json = URL_SAFE_NO_PAD.decode(cursor).ok()?;
    let (named_list, key): (String, Key) = serde_json::from_slice(&json).ok()?;
    if named_list == list { Some(key) } else { None }
}

/// Reads a whole list. `fetch` takes a cursor, and returns that page's items and the next cursor.
pub async fn all_pages<Item, Fetch: Future<Output = Result<(Vec<Item>, Option<String>), Status>>>(
    mut fetch: impl FnMut(Option<String>) -> Fetch,
) -> Result<Vec<Item>, Status> {
    let (mut all, mut cursor) = fetch(None).await?;
    while cursor.is_some() {
        let (items, next_cursor) = fetch(cursor).await?;
        all.extend(items);
        cursor = next_cursor;
    }
    Ok(all)
}

/// Awaits all pages of a list, as in `list_all!(api.list_tokens(request).tokens)?`. It sets `limit` and `cursor`.
#[macro_export]
macro_rules! list_all {
    ($api:ident.$rpc:ident($request:expr).$items:ident) => {{
        let first_request = $request;
        let client = $api.clone();
        $crate::all_pages(move |cursor| {
            let mut client = client.clone();
            let mut request = first_request.clone();
            request.limit = $crate::MAX_PAGE_SIZE;
            request.cursor = cursor;
            async move {
                let page = client.$rpc(request).await?.into_inner();
                Ok((page.$items, page.next_cursor))
            }
        })
        .await
    }};
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn page(all: &[u32], limit: u32, cursor: Option<&str>) -> (Vec<u32>, Option<String>) {
        Page::read("numbers", limit, cursor).unwrap().select(all.to_vec(), |number| *number)
    }

    #[test]
    fn a_change_between_two_pages_repeats_and_skips_nothing() {
        let (first, cursor) = page(&[30, 10, 20, 40], 2, None);
        assert_eq!(first, [10, 20]);
        assert_eq!(page(&[5, 6, 10, 30, 40], 2, cursor.as_deref()), (vec![30, 40], None));
    }

    #[test]
    fn a_limit_has_a_default_and_a_maximum() {
        let all: Vec<u32> = (0..2000).collect();
        assert_eq!(page(&all, 0, Some("")).0.len(), 100);
        assert_eq!(page(&all, 1000, None).0.len(), 1000);
        assert_eq!(Page::<u32>::read("numbers", 1001, None).unwrap_err().code(), tonic::Code::InvalidArgument);
    }

    #[test]
    fn a_cursor_of_another_list_is_refused() {
        for cursor in [cursor_after("others", &1), cursor_after("numbers", &"one"), "%".into()] {
            let refusal = Page::<u32>::read("numbers", 0, Some(&cursor)).unwrap_err();
            assert_eq!(Error::of(&refusal).code, "INVALID_CURSOR");
        }
    }
}
