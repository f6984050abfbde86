//! Lists and clears a datastore's records, for whoever may write its rules. No grant limits them.

use abide_api::{
    ClearRecordsRequest, Json, ListCollectionsRequest, ListCollectionsResponse, ListRecordsRequest,
    ListRecordsResponse, Page, list_collections_response::Collection, to_json,
};
use abide_documents::Kind;
use abide_store::Datastore;
use tonic::Status;

use super::{Api, Result};

impl Api {
    pub(super) async fn collections(&self, request: ListCollectionsRequest) -> Result<ListCollectionsResponse> {
        let page = Page::read("collections", request.limit, request.cursor.as_deref())?;
        let datastores = match &request.datastore {
            Some(name) => vec![self.store.resource(&request.org, Kind::Datastore, name).await?],
            None => self.store.resources(&request.org, Kind::Datastore).await?,
        };
        let datastores: Vec<_> = datastores.into_iter().map(Datastore::of).collect();
        let mut all = Vec::new();
        for datastore in &datastores {
            all.extend((0..datastore.spec.collections.len()).map(|place| (datastore, place)));
        }
        let (selected, next_cursor) = page.select(all, |(datastore, place)| (datastore.slug.clone(), *place));
        let mut collections = Vec::new();
        for (datastore, place) in selected {
            let name = datastore.spec.collections[place].name.clone();
            let records = self.store.count_records(datastore, &name).await?;
            collections.push(Collection { datastore: datastore.slug.clone(), name, records });
        }
        Ok(ListCollectionsResponse { collections, next_cursor })
    }

    pub(super) async fn records(&self, request: ListRecordsRequest) -> Result<ListRecordsResponse> {
        let ListRecordsRequest { org, datastore, collection, limit, cursor } = request;
        let datastore = Datastore::of(self.store.resource(&org, Kind::Datastore, &datastore).await?);
        let columns = datastore.spec.collection(&collection).map_err(Status::not_found)?.columns();
        let page = Page::read("records", limit, cursor.as_deref())?;
        let before = page.after.unwrap_or(i64::MAX);
        let rows = self.store.list_records(&datastore, &collection, before, page.fetch_limit()).await?;
        let (rows, next_cursor) = page.cut(rows, |(seq, _)| *seq);
        let records = rows.iter().map(|(_, record)| record.shown(&columns, datastore.spec.zone()));
        let records = records.map(|record| Json { text: to_json(&record) }).collect();
        Ok(ListRecordsResponse { records, fields: columns.into_iter().map(|field| field.name).collect(), next_cursor })
    }

    pub(super) async fn clear_records(&self, request: ClearRecordsRequest) -> Result<u64> {
        let datastore = Datastore::of(self.store.resource(&request.org, Kind::Datastore, &request.datastore).await?);
        datastore.spec.collection(&request.collection).map_err(Status::not_found)?;
        Ok(self.store.clear_records(&datastore, &request.collection).await?)
    }
}
