//! Jinja, with the settings and helpers that transformers gives a chat template.

use std::collections::HashSet;
use std::io::{self, Write};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, Value};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter, PrettyFormatter, Serializer};

/// A template comes with a downloaded file, so its time is bounded. Real ones take a few hundred
/// instructions for each message.
const FUEL: u64 = 5_000_000;
const MAX_INDENT: usize = 8;
const NAME: &str = "chat";

#[derive(Debug)]
pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        // The built-in filter escapes HTML and leaves out spaces, which would change the prompt.
        jinja.add_filter("tojson", tojson);
        jinja.add_template_owned(NAME, without_generation_blocks(source))?;
        Ok(Self(jinja))
    }

    /// The variables that the template reads.
    pub fn variables(&self) -> HashSet<String> {
        self.0.get_template(NAME).expect("it was added").undeclared_variables(false)
    }

    /// `None` if the text would have more than `max_bytes`.
    pub fn render(&self, variables: impl Serialize, max_bytes: usize) -> Result<Option<String>, Error> {
        let mut output = Bounded { bytes: Vec::new(), max_bytes };
        let variables = Value::from(Serde(variables));
        match self.0.get_template(NAME)?.render_captured_to(variables, &mut output) {
            Ok(_) => String::from_utf8(output.bytes).map(Some).map_err(failure),
            Err(cause) if cause.kind() == ErrorKind::WriteFailure => Ok(None),
            Err(cause) => Err(cause),
        }
    }
}

/// transformers' `generation` block only marks text for training.
fn without_generation_blocks(source: &str) -> String {
    let plain = |tag: &str| match tag.split_once("%}").map(|(name, _)| name.trim_matches(['-', '+', ' '])) {
        Some("generation") => tag.replacen("generation", "if true", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
        _ => tag.into(),
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}

fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(MAX_INDENT)));
    match (indent, options.get::<Option<Vec<String>>>("separators")?) {
        (Some(indent), _) => written(&value, PrettyFormatter::with_indent(indent.as_bytes())),
        (None, Some(separators)) if separators == [",", ":"] => written(&value, CompactFormatter),
        (None, _) => written(&value, Spaced),
    }
    .map_err(failure)
}

/// JSON as Python writes it, which is what models were trained on.
pub(super) fn spaced_json(value: &serde_json::Value) -> String {
    written(value, Spaced).expect("it is JSON already")
}

fn written(value: &impl Serialize, formatter: impl Formatter) -> serde_json::Result<String> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(String::from_utf8(bytes).expect("JSON is UTF-8"))
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        out.write_all(if is_first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

struct Bounded {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
