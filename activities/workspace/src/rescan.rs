//! Brings a workspace's state up to date with its folder.

use abide_proto::{failure::Failure, review::Author};

use crate::{Disk, Error, Result, State, authorship, changes, inventory, scan};

/// `next_author` stands for all that may write from the start of this scan on.
///
/// A folder that cannot be scanned, as when it is too large, gives a failure. The state then still has to be recorded,
/// since it says what has become of the ignored files.
pub(crate) fn rescan(disk: &Disk, state: &mut State, next_author: Author) -> Result<Option<Failure>> {
    inventory::compare(disk, state, next_author)?;
    let failure = match scan::against(disk, &state.baseline, &state.head, &state.recorded.touched) {
        Ok(scanned) => {
            if disk.layout.has_local_folder() {
                authorship::separate_own_edits(disk, state, &scanned)?;
                state.recorded.authorship.author = Some(next_author);
                state.recorded.authorship.edited_paths.clear();
            }
            state.recorded.head = scanned.digest().clone();
            state.head = scanned;
            None
        }
        Err(Error::Failed(failure)) => Some(failure),
        Err(error) => return Err(error),
    };
    state.recorded.edited = changes::between(&state.baseline, &state.head, &state.recorded).has_edits();
    Ok(failure)
}
