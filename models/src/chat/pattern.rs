//! The patterns in which [formats](super::formats) are described.
//!
//! A pattern is markup with fields in it: `$name`, `$key`, `$id`, `$index`, `$type`, `$is_string` and `$any`. What
//! follows `$ahead` must be there, but is left unread. White space is written as the pattern has it, and ignored when
//! reading, since models vary it.

/// Text that could still become markup is held back up to this length.
const MAX_MATCH_BYTES: usize = 1024;
const MAX_FIELD_BYTES: usize = 256;
const AHEAD: &str = "$ahead";

/// The values of a pattern's fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fields<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub id: &'a str,
    /// A call's place in its message, from 0.
    pub index: usize,
    /// JSON Schema's name for the type of an argument.
    pub value_type: &'a str,
}

impl Fields<'_> {
    /// The pattern with these values in it.
    pub fn fill(&self, pattern: &str) -> String {
        let mut parts = pattern.split('$');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (field, markup) = split_field(part);
            match field {
                "name" => text += self.name,
                "key" => text += self.key,
                "id" => text += self.id,
                "index" => text += &self.index.to_string(),
                "type" => text += self.value_type,
                "is_string" => text += &(self.value_type == "string").to_string(),
                _ => {}
            }
            text += markup;
        }
        text
    }
}

/// `part` follows a `$`.
fn split_field(part: &str) -> (&str, &str) {
    part.split_at(part.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(part.len()))
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// What the start of a text is.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Scan<T> {
    Found(T),
    /// More text is needed to tell.
    Undecided,
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Match<'a> {
    pub fields: Fields<'a>,
    /// The text after it.
    pub rest: &'a str,
}

/// The longest of these patterns that `text` starts with. If `is_whole`, no more text will come.
///
/// Once this has decided, more text does not change the answer.
pub(super) fn longest<'a, 'p, T>(
    patterns: impl IntoIterator<Item = (&'p str, T)>,
    text: &'a str,
    is_whole: bool,
) -> Scan<(T, Match<'a>)> {
    let window = &text[..text.floor_char_boundary(MAX_MATCH_BYTES)];
    let (may_grow, mut best) = (!is_whole && text.len() < MAX_MATCH_BYTES, None::<(T, Match)>);
    for (pattern, meaning) in patterns {
        match scan(pattern, window, Fields::default()) {
            Scan::Undecided if may_grow => return Scan::Undecided,
            Scan::Found(found)
                if best.as_ref().is_none_or(|(_, best)| found.rest.len() < best.rest.len()) =>
            {
                best = Some((meaning, found));
            }
            _ => {}
        }
    }
    best.map_or(Scan::Nothing, |(meaning, found)| {
        Scan::Found((meaning, Match { rest: &text[window.len() - found.rest.len()..], ..found }))
    })
}

/// The rest of `text` after exactly this prefix.
pub(super) fn after<'a>(prefix: &str, text: &'a str, is_whole: bool) -> Scan<&'a str> {
    match text.strip_prefix(prefix) {
        Some(rest) => Scan::Found(rest),
        None if !is_whole && prefix.starts_with(text) => Scan::Undecided,
        None => Scan::Nothing,
    }
}

fn scan<'a>(pattern: &str, mut text: &'a str, fields: Fields<'a>) -> Scan<Match<'a>> {
    for (at, expected) in pattern.char_indices().filter(|(_, character)| !character.is_whitespace()) {
        if let Some(ahead) = pattern[at..].strip_prefix(AHEAD) {
            return match scan(ahead, text, fields) {
                Scan::Found(_) => Scan::Found(Match { fields, rest: text }),
                other => other,
            };
        }
        text = text.trim_start();
        if expected == '$' {
            return scan_field(&pattern[at + 1..], text, fields);
        }
        match text.strip_prefix(expected) {
            Some(rest) => text = rest,
            None if text.is_empty() => return Scan::Undecided,
            None => return Scan::Nothing,
        }
    }
    Scan::Found(Match { fields, rest: text })
}

/// A field takes the least text after which the rest of the pattern fits.
fn scan_field<'a>(pattern: &str, text: &'a str, mut fields: Fields<'a>) -> Scan<Match<'a>> {
    let (field, pattern) = split_field(pattern);
    let may_have = |character: char| match field {
        "any" => character != '\n',
        "key" => !"\n<>\"'=,(){}".contains(character),
        "index" => character.is_ascii_digit(),
        _ => is_name_character(character),
    };
    for (end, next) in text.char_indices().take_while(|(end, _)| *end <= MAX_FIELD_BYTES) {
        let value = &text[..end];
        match field {
            "name" => fields.name = value,
            "key" => fields.key = value,
            "type" => fields.value_type = value,
            "is_string" => fields.value_type = if value == "true" { "string" } else { "object" },
            _ => {}
        }
        // `$any` begins after the whole of a name.
        let splits_word = pattern.starts_with("$any") && may_have(next);
        if (end > 0 || field == "any") && !splits_word {
            match scan(pattern, &text[end..], fields) {
                Scan::Nothing => {}
                decided => return decided,
            }
        }
        if !may_have(next) {
            return Scan::Nothing;
        }
    }
    if text.len() > MAX_FIELD_BYTES { Scan::Nothing } else { Scan::Undecided }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_and_rest<'a>(pattern: &str, text: &'a str) -> Scan<[&'a str; 2]> {
        match longest([(pattern, ())], text, false) {
            Scan::Found((_, found)) => Scan::Found([found.fields.name, found.rest]),
            Scan::Undecided => Scan::Undecided,
            Scan::Nothing => Scan::Nothing,
        }
    }

    #[test]
    fn a_field_ends_where_the_rest_of_the_pattern_fits() {
        assert_eq!(name_and_rest("f.$name:$index<a>", "f.x:y:12 <a> z"), Scan::Found(["x:y", " z"]));
        assert_eq!(name_and_rest("to=$name$any<m>", "to=get_x <c>json<m>{"), Scan::Found(["get_x", "{"]));
        assert_eq!(name_and_rest("$name)$ahead]", "f)] a"), Scan::Found(["f", "] a"]));
        assert_eq!(name_and_rest("<a>\n$name<b>", "<a>get"), Scan::Undecided);
        assert_eq!(name_and_rest("<a>\n$name<b>", "<a>get it"), Scan::Nothing);
    }
}
