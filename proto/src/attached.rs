//! The tools of datastores and channels. The worker adds them itself, and no policy gates them.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum AttachedTool {
    DescribeDatastore,
    FindRecords,
    InsertRecord,
    UpdateRecord,
    DeleteRecord,
    SendChannelMessage,
}

impl AttachedTool {
    pub const OF_RECORDS: [Self; 5] =
        [Self::DescribeDatastore, Self::FindRecords, Self::InsertRecord, Self::UpdateRecord, Self::DeleteRecord];

    pub fn writes(self) -> bool {
        !matches!(self, Self::DescribeDatastore | Self::FindRecords)
    }
}
