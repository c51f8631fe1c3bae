//! The claim API's paths.

pub const LOCK: &str = "/v1/namespaces/{namespace}/locks/{lock}";
pub const CLAIM: &str = "/v1/namespaces/{namespace}/locks/{lock}/claims/{id}";
