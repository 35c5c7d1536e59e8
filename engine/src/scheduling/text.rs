//! Turns a request's tokens into text, holding back unfinished characters and possible stop strings.

/// An invalid byte becomes U+FFFD, which takes three.
const EXPANSION: usize = 3;
const LONGEST_CHARACTER: usize = 4;

pub(crate) struct TextStream {
    stops: Vec<String>,
    /// The start of a character.
    bytes: Vec<u8>,
    /// Decoded text that may be the start of a stop string.
    held: String,
}

impl TextStream {
    /// The most text that one token can release.
    pub fn burst(longest_piece: usize, longest_stop: usize) -> usize {
        longest_stop + EXPANSION * (longest_piece + LONGEST_CHARACTER)
    }

    pub fn new(stops: Vec<String>, longest_piece: usize) -> Self {
        let longest_stop = stops.iter().map(String::len).max().unwrap_or(0);
        Self {
            stops,
            bytes: Vec::with_capacity(longest_piece + LONGEST_CHARACTER),
            held: String::with_capacity(Self::burst(longest_piece, longest_stop)),
        }
    }

    /// Adds a token's bytes and appends to `out` what has become certain, which is everything if this is
    /// the `last` token. Returns the index of the stop string that has ended the text, if one has.
    pub fn push(&mut self, piece: &[u8], last: bool, out: &mut String) -> Option<usize> {
        self.decode(piece, last);
        let stops = self.stops.iter().enumerate().filter(|(_, stop)| !stop.is_empty());
        let (stop, index) =
            stops.filter_map(|(index, stop)| Some((self.held.find(stop.as_str())?, index))).min().unzip();
        let could_become_stop =
            |at: &usize| !last && self.stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let certain = stop.or_else(|| self.held.char_indices().map(|(at, _)| at).find(could_become_stop));
        out.push_str(self.held.drain(..certain.unwrap_or(self.held.len())).as_str());
        index
    }

    fn decode(&mut self, piece: &[u8], last: bool) {
        self.bytes.extend_from_slice(piece);
        let (mut done, mut chunks) = (0, self.bytes.utf8_chunks().peekable());
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            done += chunk.valid().len();
            let unfinished = str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            let may_continue = unfinished && !last && chunks.peek().is_none();
            if !chunk.invalid().is_empty() && !may_continue {
                self.held.push(char::REPLACEMENT_CHARACTER);
                done += chunk.invalid().len();
            }
        }
        self.bytes.drain(..done);
    }
}

#[cfg(test)]
mod tests {
    use super::TextStream;

    #[test]
    fn any_cutting_gives_the_text_before_the_stop_without_growing_a_buffer() {
        let parts: [&[u8]; 7] = [b"a", b"b", b" ", "é".as_bytes(), "🦙".as_bytes(), b"\xff", b"\xe8\xaa"];
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let bytes: Vec<u8> = (0..rng.usize(1..30)).flat_map(|_| parts[rng.usize(..7)]).copied().collect();
            let stop = ["aab", "é🦙", "b a", ""][rng.usize(..4)];
            let mut stream = TextStream::new(vec![stop.into()], 5);
            let capacities = (stream.bytes.capacity(), stream.held.capacity());
            let (mut rest, mut out, mut stopped) = (&bytes[..], String::new(), false);
            while !rest.is_empty() && !stopped {
                let piece = rest.split_off(..rng.usize(..=rest.len().min(5))).unwrap();
                stopped = stream.push(piece, rest.is_empty(), &mut out).is_some();
            }
            let whole = String::from_utf8_lossy(&bytes);
            let end = whole.find(stop).filter(|_| !stop.is_empty());
            assert_eq!((&out[..], stopped), (&whole[..end.unwrap_or(whole.len())], end.is_some()));
            assert_eq!((stream.bytes.capacity(), stream.held.capacity()), capacities);
        }
    }
}
