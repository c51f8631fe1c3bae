//! Keeping tokens rising after a move, in a store that cannot raise its positions.

use serde::{Deserialize, Serialize};

use super::{EntryId, Outcome, Read};
use crate::lock::Token;

/// What to add to a position to get its token, in a store that cannot raise its positions.
///
/// Each pair is a position, and the offset that applies to the positions after it. Neither number
/// ever falls from one pair to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenOffsets(pub(super) Vec<(Token, Token)>);

impl TokenOffsets {
    /// The token of an entry at this position.
    pub fn token(&self, position: Token) -> Token {
        let step = self.0.iter().rfind(|(after, _)| *after < position);
        position + step.map_or(0, |(_, offset)| *offset)
    }

    /// Raises the offset so that every position after `after` gets a token above `floor`.
    pub fn lift(&mut self, after: Token, floor: Token) {
        self.0.push((after, floor.max(self.token(after + 1) - 1) - after));
    }

    /// Whether the last [`Self::lift`] has put every later token above `floor`.
    pub fn reaches(&self, floor: Token) -> bool {
        self.0.last().is_some_and(|(after, offset)| after + offset >= floor)
    }

    /// Whether offsets that were read from storage are in order and in range.
    pub fn are_sound(&self) -> bool {
        self.0.is_sorted_by(|a, b| a.0 <= b.0 && a.1 <= b.1)
            && self.0.iter().all(|&(after, offset)| after.saturating_add(offset) < Read::END / 2)
    }

    /// Sets the entry's offset.
    pub fn apply(&self, id: &mut EntryId) {
        id.token_offset = self.token(id.position) - id.position;
    }
}

impl Outcome {
    /// The id of every entry in this outcome.
    #[doc(hidden)]
    pub fn ids_mut(&mut self) -> impl Iterator<Item = &mut EntryId> {
        let (written, read) = match self {
            Self::Written(id, ahead) => (Some(id), ahead.as_mut()),
            Self::Read(entries) => (None, Some(entries)),
            Self::Removed | Self::Missed => (None, None),
        };
        read.into_iter().flatten().map(|entry| &mut entry.id).chain(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lift_changes_only_later_tokens_and_never_lowers_one() {
        let mut offsets = TokenOffsets::default();
        offsets.lift(10, 1000);
        offsets.lift(20, 500);
        offsets.lift(30, 2000);
        let tokens = [10, 11, 21, 30, 31].map(|position| offsets.token(position));
        assert_eq!(tokens, [10, 1001, 1011, 1020, 2001]);
        assert!(offsets.are_sound() && !TokenOffsets(vec![(1, 9), (2, 8)]).are_sound());
    }
}
