//! The API keeps to its OpenAPI document, whatever it is sent.

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::site::Site;
use crate::support::Store;

const SEED: u64 = 4;
const REQUESTS: usize = 1500;

#[tokio::test]
async fn generated_requests_get_documented_answers_and_no_server_error() {
    let site = Site::start().await;
    site.lock_on(Store::Redis, "jobs", "30s").await;
    let document = site.caller.with_token("").get("/openapi.json").await.expect(200);
    let mut operations = Vec::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        operations
            .extend(item.as_object().unwrap().iter().map(|(method, spec)| (path, method, spec)));
    }
    let mut fuzzer = Fuzzer { random: StdRng::seed_from_u64(SEED), document: &document };
    let mut statuses = std::collections::BTreeSet::new();
    for _ in 0..REQUESTS {
        let (template, method, spec) = *operations.choose(&mut fuzzer.random).unwrap();
        let url = fuzzer.url(&template.replace("{namespace}", site.namespace().name()), spec);
        let body = fuzzer.body(spec);
        let method = Method::from_bytes(method.to_uppercase().as_bytes()).unwrap();
        let request = format!("{method} {url} {}", String::from_utf8_lossy(&body));
        let answer = site.caller.send(method, &url, body).await;
        let documented = &spec["responses"][answer.status.to_string()];
        assert!(answer.status < 500 && documented.is_object(), "{request}: {answer:?}");
        if let Some((content_type, content)) =
            documented["content"].as_object().and_then(|c| c.iter().next())
        {
            assert_eq!(answer.headers["content-type"], content_type, "{request}");
            assert!(fits(&document, &content["schema"], &answer.body), "{request}: {answer:?}");
        }
        statuses.insert(answer.status);
    }
    assert!(statuses.is_superset(&[200, 202, 204, 400, 409, 410].into()), "only {statuses:?}");
    // Whatever was sent, the record is still one that can be read.
    site.caller.get("jobs").await.expect(200);
    site.replica.stop().await;
}

fn resolve<'a>(document: &'a Value, schema: &'a Value) -> &'a Value {
    schema["$ref"].as_str().map_or(schema, |reference| document.pointer(&reference[1..]).unwrap())
}

fn has_type(value: &Value, name: &Value) -> bool {
    match name.as_str() {
        Some("null") => value.is_null(),
        Some("boolean") => value.is_boolean(),
        Some("integer") => value.is_i64() || value.is_u64(),
        Some("string") => value.is_string(),
        Some("array") => value.is_array(),
        Some("object") => value.is_object(),
        Some(other) => panic!("the document has the type {other}"),
        None => name.as_array().is_none_or(|names| names.iter().any(|name| has_type(value, name))),
    }
}

/// Checks types, alternatives, required fields and enumerations, all the way down.
fn fits(document: &Value, schema: &Value, value: &Value) -> bool {
    let schema = resolve(document, schema);
    let list = |name: &str| schema[name].as_array().into_iter().flatten();
    let fields = schema["properties"].as_object().into_iter().flatten();
    (schema["oneOf"].is_null() || list("oneOf").any(|one| fits(document, one, value)))
        && has_type(value, &schema["type"])
        && (schema["enum"].is_null() || list("enum").any(|allowed| allowed == value))
        && list("allOf").all(|part| fits(document, part, value))
        && list("required").all(|name| value.get(name.as_str().unwrap()).is_some())
        && { fields }.all(|(name, field)| value.get(name).is_none_or(|v| fits(document, field, v)))
        && value.as_array().into_iter().flatten().all(|item| fits(document, &schema["items"], item))
}

struct Fuzzer<'a> {
    random: StdRng,
    document: &'a Value,
}

impl Fuzzer<'_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    fn url(&mut self, template: &str, operation: &Value) -> String {
        // A missing lock is awaited for a moment, so few requests name one.
        let lock = if self.random.random_ratio(1, 300) { "%00%0A" } else { "jobs" };
        let mut url = template.replace("{lock}", lock) + "?";
        for parameter in operation["parameters"].as_array().unwrap() {
            let name = parameter["name"].as_str().unwrap();
            let value = match (name, self.value(&parameter["schema"])) {
                ("wait", _) => {
                    self.pick(&["0", "1ms", "2MS", "-1s", "1e99", "nan", "99999999h", ""]).into()
                }
                ("keepFor", _) => self.pick(&["0", "1ms", "1e18", "7000000d", "-1", "ever"]).into(),
                (_, Value::String(text)) => text,
                (_, other) => other.to_string(),
            };
            let value = utf8_percent_encode(&value, NON_ALPHANUMERIC).to_string();
            if parameter["in"] == "path" {
                url = url.replace(&format!("{{{name}}}"), &value);
            } else if self.random.random_ratio(1, 3) {
                url += &format!("{name}={value}&");
            }
        }
        url
    }

    fn body(&mut self, operation: &Value) -> Vec<u8> {
        let Some(schema) = operation.pointer("/requestBody/content/application~1json/schema")
        else {
            return Vec::new();
        };
        let mut body = self.value(schema).to_string().into_bytes();
        let index = self.random.random_range(0..body.len());
        match self.random.random_range(0..20) {
            0 => body.truncate(index),
            1 => body[index] = self.random.random(),
            2 => body = [&br#"{"holder":"#[..], &[b'['; 10_000]].concat(),
            _ => {}
        }
        body
    }

    /// Mostly what the schema asks for, at its edges, and sometimes something else.
    fn value(&mut self, schema: &Value) -> Value {
        let schema = resolve(self.document, schema);
        if self.random.random_ratio(1, 15) {
            return self.pick(&[
                json!(null),
                json!([]),
                json!({"x": 1}),
                json!(1e300),
                json!("\0"),
                json!(""),
            ]);
        }
        if let Some(alternatives) = schema["oneOf"].as_array() {
            let alternative = self.pick(alternatives);
            return self.value(&alternative);
        }
        if let Some(allowed) = schema["enum"].as_array() {
            return self.pick(allowed);
        }
        match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap() {
            "object" => {
                let mut fields: Vec<_> = schema["properties"].as_object().unwrap().iter().collect();
                fields.retain(|_| self.random.random_ratio(1, 3));
                fields.into_iter().map(|(name, field)| (name.clone(), self.value(field))).collect()
            }
            "string" => {
                let limit = schema["maxLength"].as_u64().unwrap_or(300) as usize;
                let (longest, too_long) = ("x".repeat(limit), "x".repeat(limit + 1));
                let texts = [
                    "a",
                    "b",
                    "c",
                    "a/../b",
                    "'; --",
                    "\u{1f}\u{1e}\r\n",
                    "锁🔒",
                    "%",
                    &longest,
                    &too_long,
                ];
                self.pick(&texts).into()
            }
            "integer" => self.pick(&[
                json!(0),
                json!(1),
                json!(-1),
                json!(i32::MAX),
                json!(i32::MIN),
                json!(u64::MAX),
            ]),
            "boolean" => self.random.random::<bool>().into(),
            _ => Value::Null,
        }
    }
}
