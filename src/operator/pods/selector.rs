//! Label selectors, over compact pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, ParseExpressionError, SelectorExt};

use super::Pod;
use crate::operator::topics::Topic;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Expression>);

impl TryFrom<LabelSelector> for Selector {
    type Error = ParseExpressionError;

    fn try_from(selector: LabelSelector) -> Result<Self, Self::Error> {
        Ok(Self(kube::core::Selector::try_from(selector)?.into_iter().collect()))
    }
}

impl Selector {
    /// An empty selector matches no pod.
    pub fn matches(&self, pod: &Pod) -> bool {
        let labels = pod.labels.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let labels = labels.collect();
        !self.0.is_empty() && self.0.iter().all(|expression| expression.matches(&labels))
    }

    /// The narrowest topic that every matching pod has.
    pub fn topic(&self, namespace: &str, size: impl Fn(Topic) -> usize) -> Topic {
        let labels = self.0.iter().filter_map(|expression| match expression {
            Expression::Equal(name, value) => Some(Topic::label(namespace, name, value)),
            _ => None,
        });
        labels.min_by_key(|topic| size(*topic)).unwrap_or(Topic::namespace(namespace))
    }
}
