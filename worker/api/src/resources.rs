//! Lists stored documents, and the variables that they declare.

use abide_api::{GetResourcesRequest, GetResourcesResponse, ListVariablesRequest, ListVariablesResponse, Page};
use abide_documents::Spec;
use abide_store::Resource;
use tonic::Status;

use super::{Api, Result, kind};

impl Api {
    pub(super) async fn resources(&self, request: GetResourcesRequest) -> Result<GetResourcesResponse> {
        let page = Page::read("resources", request.limit, request.cursor.as_deref())?;
        let kind = kind(&request.kind)?;
        let mut all = match &request.name {
            Some(name) if !self.bearer.sees_document(kind, name) => return Err(not_for_this_token().into()),
            Some(name) => vec![self.store.resource(&request.org, kind, name).await?],
            None => self.store.resources(&request.org, kind).await?,
        };
        all.retain(|resource| self.bearer.sees_document(kind, &resource.document.metadata.slug));
        let (resources, next_cursor) = page.select(all, slug_of);
        Ok(GetResourcesResponse { resources: resources.into_iter().map(shown).collect(), next_cursor })
    }

    pub(super) async fn variables(&self, request: ListVariablesRequest) -> Result<ListVariablesResponse> {
        let page = Page::read("variables", request.limit, request.cursor.as_deref())?;
        let kind = kind(&request.kind)?;
        self.bearer.require_agents(std::slice::from_ref(&request.name))?;
        if self.bearer.end_user().is_some() {
            return Ok(ListVariablesResponse::default());
        }
        if !self.bearer.sees_document(kind, &request.name) {
            return Err(not_for_this_token().into());
        }
        let all = self.runs.variable_names(&request.org, kind, &request.name).await?;
        let (names, next_cursor) = page.select(all, String::clone);
        Ok(ListVariablesResponse { names, next_cursor })
    }
}

fn not_for_this_token() -> Status {
    Status::permission_denied("this token is not for that document")
}

pub(super) fn slug_of(resource: &Resource) -> String {
    resource.document.metadata.slug.clone()
}

/// Adds what the store knows of a document to its metadata.
fn shown(Resource { id, version, mut document, .. }: Resource) -> abide_api::Resource {
    document.metadata.id = Some(id);
    document.metadata.version = Some(version.into());
    if let Spec::Skill(skill) = &document.spec {
        document.metadata.annotations.insert("digest".into(), skill.digest().to_string());
    }
    document.into()
}
