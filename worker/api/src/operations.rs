//! Lists the writes whose outcome is unknown.

use abide_api::{Convert, ListOperationsRequest, ListOperationsResponse, Page};

use super::{Api, Result};

impl Api {
    pub(super) async fn operations(&self, request: ListOperationsRequest) -> Result<ListOperationsResponse> {
        let page = Page::read("operations", request.limit, request.cursor.as_deref())?;
        let operations = self.store.operations(&request.org, request.all, page.after, page.fetch_limit()).await?;
        let (operations, next_cursor) = page.cut(operations, |operation| (operation.captured_at, operation.id));
        Ok(ListOperationsResponse { operations: operations.into_api(), next_cursor })
    }
}
