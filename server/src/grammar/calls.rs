//! The rules for tool calls, in the model's own format.

use plateau_models::chat::formats::{Arguments, Pairs, Values};
use plateau_models::chat::{GEMMA_QUOTE, Markup, PatternFields, Types};
use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Rules, literal};
use super::schema::Schema;

/// Keywords for strings that only JSON's own grammar enforces.
const ONLY_IN_JSON: [&str; 5] = ["format", "anyOf", "oneOf", "allOf", "pattern"];

pub struct Calls {
    /// Each tool's name, and the schema of its arguments.
    pub tools: Vec<(String, Schema)>,
    pub is_required: bool,
    pub are_many: bool,
}

impl Calls {
    /// The expression for an answer of calls. With `has_free_text`, text may stand before them or in their place.
    pub(super) fn write(
        self,
        markup: &Markup,
        has_free_text: bool,
        rules: &mut Rules,
    ) -> Result<String, String> {
        let (format, opener) = (markup.calls, markup.calls.opener());
        // The opener has a rule of its own, since it is what ends free text.
        let (begin, between, head) = match format.begin.strip_prefix(opener) {
            Some(begin) => (begin, format.between.into(), format.head),
            None => ("", [format.between, opener].concat(), &format.head[opener.len()..]),
        };
        let (first_name, mut alternatives) = (self.tools[0].0.clone(), Vec::new());
        for (name, mut schema) in self.tools {
            schema.value["type"] = "object".into();
            let arguments = match &format.arguments {
                Arguments::Json | Arguments::InObject => rules.schema(schema),
                Arguments::Pairs(pairs) => PairRules { pairs, rules }.arguments(schema),
            };
            let head = PatternFields { name: &name, id: "call", ..Default::default() }.fill(head);
            let arguments = arguments.map_err(|cause| format!("{name}: {cause}"))?;
            alternatives.push(format!("{} {arguments} {}", literal(&head), literal(format.tail)));
        }
        let call = rules.add("call", &alternatives.join(" | "));
        let more = if self.are_many { format!("({} {call})*", literal(&between)) } else { String::new() };
        let calls = rules.add("calls", &format!("{} {call} {more} {}", literal(begin), literal(format.end)));

        if !has_free_text {
            let before =
                PatternFields { name: &first_name, ..Default::default() }.fill(markup.thinking.before_calls);
            return Ok(format!("{} {calls}", literal(&(before + opener))));
        }
        // Free text has nothing that a reader would take for a call, or for thinking that a call may follow.
        let mut unchecked = vec![
            format!(r"/([\[\s]|```(json)?)*\{{/ {ANY_TEXT}"),
            format!(r"/\s*/ {} {ANY_TEXT}", literal(markup.thinking.open.trim())),
        ];
        let anywhere = format.other_openers().map(literal);
        let on_a_line = format.is_unmarked().then(|| r#"/\n([\[\s]|```(json)?)*\{\s*"name"/"#.to_owned());
        unchecked.extend(anywhere.chain(on_a_line).map(|start| format!("{ANY_TEXT} {start} {ANY_TEXT}")));
        let text = rules.add("TEXT", &format!(r"/(.|\n)+/ & ~({})", unchecked.join(" | ")));
        let lead = match format.is_unmarked() {
            true => format!(r#"({text}? "\n")? {}"#, literal(opener)),
            false => format!("{text}? {}", literal(opener)),
        };
        Ok(format!("{text} | {} {calls}", rules.add("lead[lazy]", &lead)))
    }
}

/// Writes the rules for arguments that come as pairs of a key and a value.
struct PairRules<'a> {
    pairs: &'static Pairs,
    rules: &'a mut Rules,
}

impl PairRules<'_> {
    /// The properties come in the schema's order.
    fn arguments(&mut self, schema: Schema) -> Result<String, String> {
        let Schema { value: root, is_strict } = self.rules.prepare(schema)?;
        let (separator, end) = (literal(self.pairs.separator), literal(self.pairs.end));
        let Some(properties) = root["properties"].as_object() else {
            let pair = self.any_pair();
            return Ok(format!("({pair} ({separator} {pair})*)? {end}"));
        };
        for keyword in ["anyOf", "oneOf", "allOf", "minProperties", "maxProperties"] {
            root.get(keyword).map_or(Ok(()), |_| self.rules.cannot_enforce(keyword, is_strict))?;
        }
        // The rules for the properties from here on: if none has come yet, and if one has.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, schema) in properties.iter().rev() {
            let pair = self.pair(key, schema, &root, is_strict)?;
            let is_required =
                root["required"].as_array().is_some_and(|names| names.iter().any(|name| name == key));
            let (from_first, from_later) = match is_required {
                true => (format!("{pair} {later}"), format!("{separator} {pair} {later}")),
                false if first.is_empty() => (format!("{pair}?"), format!("({separator} {pair})?")),
                false => (format!("{pair} {later} | {first}"), format!("({separator} {pair})? {later}")),
            };
            (first, later) = (
                self.rules.add_numbered("first", &from_first),
                self.rules.add_numbered("later", &from_later),
            );
        }
        Ok(format!("{first} {end}"))
    }

    fn open(&self, key: &str, value_type: &str) -> String {
        PatternFields { key, value_type, ..Default::default() }.fill(self.pairs.open)
    }

    fn any_pair(&mut self) -> String {
        let open = self.open("\0", "string");
        let (before, after) = open.split_once('\0').expect("a pair has a key");
        let open =
            self.rules.add_numbered("KEY", &format!(r"{} /[\w-]+/ {}", literal(before), literal(after)));
        let json = format!("{} {}", self.rules.json(Schema::lenient(json!({}))), literal(self.pairs.close));
        match self.pairs.values {
            Values::Python => format!("({open} {json})"),
            Values::Gemma => format!("({open} ({} | {json}))", self.text(&json!({}))),
            Values::Bare | Values::BareOrCdata => format!("({open} {})", self.text(&json!({}))),
        }
    }

    fn pair(&mut self, key: &str, schema: &Value, root: &Value, is_strict: bool) -> Result<String, String> {
        let (types, close) = (Types::allowed_by(schema, root), literal(self.pairs.close));
        // A Python string may be written as JSON's is.
        let has_own_strings = self.pairs.values != Values::Python && types.includes(Types::STRING);
        let mut alternatives = Vec::new();
        if has_own_strings {
            let of_strings = string_branch(schema, root);
            for keyword in ONLY_IN_JSON.into_iter().filter(|keyword| of_strings.get(keyword).is_some()) {
                if keyword != "pattern" || pattern_of(of_strings).is_none() {
                    self.rules.cannot_enforce(keyword, is_strict)?;
                }
            }
            alternatives.push(format!("{} {}", literal(&self.open(key, "string")), self.text(of_strings)));
        }
        let others = Vec::from_iter(types.names().filter(|name| *name != "string" || !has_own_strings));
        if let Some(value_type) = others.first() {
            let mut whole = json!({"type": others, "allOf": [schema]});
            for key in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some()) {
                whole[key] = root[key].clone();
            }
            let json = match (self.pairs.values, schema["type"] == "boolean") {
                (Values::Python, true) if schema.get("const").is_none() => r#"("True" | "False")"#.into(),
                _ => self.rules.json(Schema { value: whole, is_strict }),
            };
            alternatives.push(format!("{} {json} {close}", literal(&self.open(key, value_type))));
        }
        Ok(self.rules.add_numbered("pair", &alternatives.join(" | ")))
    }

    /// A string that is written without escapes, with what ends it. It is one lexeme, as the lexer cannot look ahead.
    fn text(&mut self, schema: &Value) -> String {
        let (quote, close) = match self.pairs.values {
            Values::Gemma => (GEMMA_QUOTE, GEMMA_QUOTE),
            _ => ("", self.pairs.close),
        };
        let values =
            schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref));
        let choices =
            values.map(|values| Vec::from_iter(values.iter().filter_map(Value::as_str).map(literal)));
        let [least, most] = ["minLength", "maxLength"].map(|key| schema[key].as_u64());
        let lengths = least.or(most).map(|_| {
            format!(
                r"/(.|\n){{{},{}}}/",
                least.unwrap_or(0),
                most.map_or(String::new(), |most| most.to_string())
            )
        });
        let unclosed = format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(close.trim()));
        let choices =
            choices.filter(|choices| !choices.is_empty()).map(|choices| format!("({})", choices.join(" | ")));
        let conditions = [Some(ANY_TEXT.into()), choices, lengths, pattern_of(schema), Some(unclosed)];
        let body = Vec::from_iter(conditions.into_iter().flatten()).join(" & ");
        self.rules.add_numbered("STRING", &format!("{} ({body}) {}", literal(quote), literal(close)))
    }
}

/// The part of a schema that describes its strings, through references and through a union in which only one does.
fn string_branch<'a>(mut schema: &'a Value, root: &'a Value) -> &'a Value {
    const MAX_DEPTH: usize = 8;
    for _ in 0..MAX_DEPTH {
        let branches = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array());
        let mut of_strings = branches
            .into_iter()
            .flatten()
            .filter(|branch| Types::allowed_by(branch, root).includes(Types::STRING));
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        match target
            .or(of_strings.next().filter(|_| schema.get("type").is_none() && of_strings.next().is_none()))
        {
            Some(inner) => schema = inner,
            None => break,
        }
    }
    schema
}

/// A schema's `pattern` as an expression for the whole string. `None` if it has anchors other than around all of it.
fn pattern_of(schema: &Value) -> Option<String> {
    let pattern = schema["pattern"].as_str()?;
    let (rest, before) = pattern.strip_prefix('^').map_or((pattern, ANY_TEXT), |rest| (rest, ""));
    let (inner, after) = rest.strip_suffix('$').map_or((rest, ANY_TEXT), |inner| (inner, ""));
    let has_other_anchors = inner.replace("[^", "").contains(['^', '$', '\n']) || inner.ends_with('\\');
    let escaped = inner.replace(r"\/", "/").replace('/', r"\/");
    (!has_other_anchors).then(|| format!("({before} /({escaped})/ {after})"))
}
