//! The tools of a request, of every kind, as the plain functions that a template knows.

use plateau_models::chat::{Signature, Tool};
use serde_json::{Value, json};

use super::chat::{take, take_text};
use crate::error::ApiError;

const MAX_NAME_BYTES: usize = 128;
/// The one argument of the function that stands for a custom tool.
const INPUT: &str = "input";

/// A tool as its client knows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    /// Whether it takes free text, and not JSON.
    pub is_custom: bool,
}

impl ClientTool {
    /// The name that the model sees.
    pub fn full_name(&self) -> String {
        self.namespace.as_ref().map_or(self.name.clone(), |namespace| format!("{namespace}.{}", self.name))
    }

    /// The tool that a model means by this name. It may leave out a namespace that is not needed.
    pub fn called(name: &str, tools: &[Self]) -> Self {
        let mut namesakes = tools.iter().filter(|tool| tool.name == name);
        let only = namesakes.next().filter(|_| namesakes.next().is_none());
        let known = tools.iter().find(|tool| tool.full_name() == name).or(only);
        known.cloned().unwrap_or(Self { namespace: None, name: name.into(), is_custom: false })
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.full_name().len()
    }
}

/// The arguments that stand for a custom tool's input.
pub fn custom_arguments(input: Value) -> Value {
    Value::from_iter([(INPUT, input)])
}

/// The reverse. Arguments of another form are the input as they are.
pub fn custom_input(arguments: &str) -> String {
    let input =
        serde_json::from_str(arguments).ok().and_then(|mut arguments| take_text(&mut arguments, INPUT));
    input.unwrap_or_else(|| arguments.into())
}

pub struct Offered {
    pub client: ClientTool,
    pub function: Tool,
    pub is_strict: bool,
}

#[derive(Default)]
pub struct Tools {
    pub offered: Vec<Offered>,
    /// The types of those that only a provider could run, such as `web_search`.
    pub left_out: Vec<String>,
}

impl Tools {
    /// One of OpenAI's. Chat nests its members under its type, and the Responses API does not.
    pub fn add_openai(&mut self, mut tool: Value, namespace: Option<&str>) -> Result<(), ApiError> {
        let kind =
            take_text(&mut tool, "type").ok_or_else(|| ApiError::field("tools", "must each have a type"))?;
        let mut members = Some(take(&mut tool, &kind)).filter(Value::is_object).unwrap_or(tool);
        match kind.as_str() {
            "function" => self.add(&mut members, "parameters", namespace, false),
            "custom" => {
                let format = members["format"].get("grammar").unwrap_or(&members["format"]);
                let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
                    (Some(syntax), Some(grammar)) => {
                        format!("Text that follows this {syntax} grammar:\n{grammar}")
                    }
                    _ => "Free text".into(),
                };
                let properties = json!({INPUT: {"type": "string", "description": description}});
                let schema = json!({"type": "object", "properties": properties, "required": [INPUT]});
                members.as_object_mut().map(|members| members.insert("parameters".into(), schema));
                self.add(&mut members, "parameters", namespace, true)
            }
            "namespace" if namespace.is_none() => self.add_namespace(members),
            _ => {
                self.left_out.push(kind);
                Ok(())
            }
        }
    }

    fn add_namespace(&mut self, mut namespace: Value) -> Result<(), ApiError> {
        let (name, first) = (name_of(&namespace)?, self.offered.len());
        let Value::Array(tools) = take(&mut namespace, "tools") else {
            return Err(ApiError::field("tools", "has a namespace with no list of tools"));
        };
        tools.into_iter().try_for_each(|tool| self.add_openai(tool, Some(&name)))?;
        if let Some((about, first)) =
            take_text(&mut namespace, "description").zip(self.offered.get_mut(first))
        {
            first.function.description.insert_str(0, &format!("(About the tools of {name}: {about})\n"));
        }
        Ok(())
    }

    /// `members` has OpenAI's `name`, `description` and `strict`, and a schema under `schema_key`.
    pub fn add(
        &mut self,
        members: &mut Value,
        schema_key: &str,
        namespace: Option<&str>,
        is_custom: bool,
    ) -> Result<(), ApiError> {
        let client =
            ClientTool { namespace: namespace.map(String::from), name: name_of(members)?, is_custom };
        let parameters = match take(members, schema_key) {
            Value::Null => json!({"type": "object", "properties": {}}),
            schema @ Value::Object(_) => schema,
            _ => {
                return Err(ApiError::field(
                    "tools",
                    format!("must each have a JSON schema as {schema_key}"),
                ));
            }
        };
        let description = take_text(members, "description").unwrap_or_default();
        let function = Tool { name: client.full_name(), description, parameters };
        self.offered.push(Offered { client, function, is_strict: members["strict"] == true });
        Ok(())
    }

    /// Those in a namespace are also known without it.
    pub fn signatures(&self) -> impl Iterator<Item = Signature> {
        let short = self.offered.iter().filter(|tool| tool.client.namespace.is_some()).map(|tool| {
            let mut signature = Signature::of(&tool.function);
            signature.name.clone_from(&tool.client.name);
            signature
        });
        self.offered.iter().map(|tool| Signature::of(&tool.function)).chain(short)
    }
}

fn name_of(tool: &Value) -> Result<String, ApiError> {
    let is_usable = |name: &&str| {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
    };
    let problem = || format!("must each have a name of up to {MAX_NAME_BYTES} letters, digits and _-.:/");
    tool["name"]
        .as_str()
        .filter(is_usable)
        .map(String::from)
        .ok_or_else(|| ApiError::field("tools", problem()))
}
