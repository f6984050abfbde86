//! Finds the content that something refers to.

use std::{
    collections::HashSet,
    io::{self, Write},
};

use abide_proto::id::Digest;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{Error, Result, Store, content::Stored, error::blob_error, sql};

impl Store {
    /// Whatever looks like a digest counts as one, so no format can hide a reference from this.
    pub(crate) async fn needed(&self, stored: &HashSet<Digest>) -> Result<HashSet<Digest>> {
        let mut needed = HashSet::new();
        // Records are large, and hold nothing of abide's.
        let may_refer =
            |(table, _): &(String, String)| !["contents", "records", "record_keys"].contains(&table.as_str());
        for (table, column) in self.db.text_columns().await?.into_iter().filter(may_refer) {
            let select = sql::composed(format!(r#"SELECT "{column}" FROM "{table}" WHERE length("{column}") >= 64"#));
            select
                .for_each(&self.db.read, |(text,): (String,)| needed.extend(digests_in(text.as_bytes(), stored)))
                .await?;
        }
        let mut unread: Vec<_> = needed.iter().cloned().collect();
        while let Some(digest) = unread.pop() {
            let unreadable = |error| {
                Error::Refused(format!("no content was deleted, since {digest} is needed, and cannot be read: {error}"))
            };
            let named = self.references_of(&digest, stored).await.map_err(unreadable)?;
            unread.extend(named.into_iter().filter(|named| needed.insert(named.clone())));
        }
        Ok(needed)
    }

    /// Only JSON names other content, so of any other file only the start is fetched.
    async fn references_of(&self, digest: &Digest, stored: &HashSet<Digest>) -> Result<Vec<Digest>> {
        let mut pieces = match self.stored(digest).await? {
            Stored::Inline(zstd) => stream::iter([Ok(zstd.into())]).boxed(),
            Stored::Object(object) => object.into_stream(),
        };
        let mut scan = zstd::stream::write::Decoder::new(DigestFinder {
            stored,
            is_json: None,
            tail: Vec::new(),
            named: HashSet::new(),
        })?;
        while let Some(piece) = pieces.try_next().await.map_err(blob_error)? {
            if scan.get_ref().is_json == Some(false) {
                break;
            }
            for part in piece.chunks(1024) {
                scan.write_all(part)?;
                tokio::task::yield_now().await;
            }
        }
        scan.flush()?;
        Ok(scan.into_inner().named.into_iter().collect())
    }
}

/// Finds digests in content that comes in pieces.
struct DigestFinder<'a> {
    stored: &'a HashSet<Digest>,
    is_json: Option<bool>,
    /// The last bytes so far, which may be the start of a digest.
    tail: Vec<u8>,
    named: HashSet<Digest>,
}

impl Write for DigestFinder<'_> {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.is_json = self.is_json.or(piece.first().map(|first| b"{[\"".contains(first)));
        if self.is_json == Some(true) {
            self.tail.extend(piece);
            self.named.extend(digests_in(&self.tail, self.stored));
            self.tail.drain(..self.tail.len().saturating_sub(65));
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn digests_in<'a>(text: &'a [u8], stored: &'a HashSet<Digest>) -> impl Iterator<Item = Digest> + 'a {
    let words = text.split(|byte| !byte.is_ascii_hexdigit()).filter(|word| word.len() == 64);
    words.filter_map(|word| str::from_utf8(word).ok()?.parse().ok()).filter(|digest| stored.contains(digest))
}
