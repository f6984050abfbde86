//! Lists and clears a datastore's records, for whoever may write its rules. No grant limits them.

use abide_api::{
    ClearRecordsRequest, ListCollectionsRequest, ListRecordsRequest, ListRecordsResponse,
    list_collections_response::Collection, to_json,
};
use abide_documents::Kind;
use abide_store::Datastore;
use tonic::Status;

use super::{Api, Result, page_size};

impl Api {
    pub(super) async fn collections(&self, request: ListCollectionsRequest) -> Result<Vec<Collection>> {
        let datastores = match &request.datastore {
            Some(name) => vec![self.store.resource(&request.org, Kind::Datastore, name).await?],
            None => self.store.resources(&request.org, Kind::Datastore).await?,
        };
        let mut all = Vec::new();
        for datastore in datastores.into_iter().map(Datastore::of) {
            for name in datastore.spec.collections.iter().map(|collection| collection.name.clone()) {
                let records = self.store.count_records(&datastore, &name).await?;
                all.push(Collection { datastore: datastore.slug.clone(), name, records });
            }
        }
        Ok(all)
    }

    pub(super) async fn records(&self, request: ListRecordsRequest) -> Result<ListRecordsResponse> {
        let ListRecordsRequest { org, datastore, collection, limit, cursor } = request;
        let datastore = Datastore::of(self.store.resource(&org, Kind::Datastore, &datastore).await?);
        let columns = datastore.spec.collection(&collection).map_err(Status::not_found)?.columns();
        let limit = page_size(limit)?;
        let mut page = self.store.list_records(&datastore, &collection, cursor.unwrap_or(i64::MAX), limit + 1).await?;
        let has_more = page.len() > limit as usize;
        page.truncate(limit as usize);
        Ok(ListRecordsResponse {
            records_json: page
                .iter()
                .map(|(_, record)| to_json(&record.shown(&columns, datastore.spec.zone())))
                .collect(),
            fields: columns.into_iter().map(|field| field.name).collect(),
            cursor: page.last().filter(|_| has_more).map(|(seq, _)| *seq),
        })
    }

    pub(super) async fn clear_records(&self, request: ClearRecordsRequest) -> Result<u64> {
        let datastore = Datastore::of(self.store.resource(&request.org, Kind::Datastore, &request.datastore).await?);
        datastore.spec.collection(&request.collection).map_err(Status::not_found)?;
        Ok(self.store.clear_records(&datastore, &request.collection).await?)
    }
}
