//! A user's own prompts. Errors name a line, and never repeat its text.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use plateau_models::read_text;
use serde_json::{Deserializer, Value};

/// Each prompt, with the line that it ends on.
pub fn read(path: &Path) -> Result<Vec<(usize, String)>> {
    let text = read_text(path)?;
    let has_json_name = path.extension().is_some_and(|extension| {
        ["jsonl", "ndjson", "json"].iter().any(|name| extension.eq_ignore_ascii_case(name))
    });
    let prompts = if has_json_name || text.trim_start().starts_with("{\"") {
        from_json(&text)
    } else {
        Ok(from_lines(&text))
    };
    let prompts = prompts.with_context(|| path.display().to_string())?;
    ensure!(!prompts.is_empty(), "{} has no prompts", path.display());
    Ok(prompts)
}

fn from_lines(text: &str) -> Vec<(usize, String)> {
    let lines = (1..)
        .zip(text.lines())
        .flat_map(|(number, line)| line.split('\r').map(move |part| (number, part.trim())));
    lines.filter(|(_, line)| !line.is_empty()).map(|(number, line)| (number, line.into())).collect()
}

fn from_json(text: &str) -> Result<Vec<(usize, String)>> {
    let (mut values, mut prompts) = (Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    let (mut line, mut counted) = (1, 0);
    while let Some(value) = values.next().transpose().context("it is not valid JSON Lines")? {
        line += text[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        for record in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let missing = || {
                anyhow!(
                    "line {line} has no text: expected a string, or an object with \"prompt\", \"text\" or \"messages\""
                )
            };
            prompts.push((line, prompt(record).filter(|prompt| !prompt.is_empty()).ok_or_else(missing)?));
        }
    }
    Ok(prompts)
}

/// `body` is where a line of OpenAI's batch format keeps its request.
fn prompt(record: &Value) -> Option<String> {
    match record {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => Some(parts.iter().filter_map(prompt).collect::<Vec<_>>().join("\n")),
        Value::Object(fields) => ["prompt", "text", "messages", "content", "body"]
            .iter()
            .find_map(|name| prompt(fields.get(*name)?)),
        _ => None,
    }
}
