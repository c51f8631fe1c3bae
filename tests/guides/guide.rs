//! The code blocks of a guide, in the order in which a reader meets them.

use std::collections::VecDeque;
use std::{fs, thread};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TextMergeStream};

use crate::support::env::repository_path;

/// Dropping it fails the test if a block was left out.
pub struct Guide {
    /// Each block's language and text.
    blocks: VecDeque<(String, String)>,
}

impl Guide {
    /// Each replacement gives a placeholder of the page, such as a host, and the test's own value.
    pub fn read(name: &str, replacements: &[(&str, &str)]) -> Self {
        let mut page = fs::read_to_string(repository_path("docs/guides").join(name)).unwrap();
        for (placeholder, value) in replacements {
            assert!(page.contains(placeholder), "{name} no longer has {placeholder}");
            page = page.replace(placeholder, value);
        }
        let events: Vec<_> = TextMergeStream::new(Parser::new(&page)).collect();
        let blocks = events.windows(2).filter_map(|pair| match pair {
            [Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))), Event::Text(text)] => {
                Some((language.to_string(), text.to_string()))
            }
            _ => None,
        });
        Self { blocks: blocks.collect() }
    }

    /// The next block, which must be in this language.
    pub fn block(&mut self, language: &str) -> String {
        let (found, text) = self.blocks.pop_front().expect("another block in the guide");
        assert_eq!(found, language, "the next block is:\n{text}");
        text
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        assert!(thread::panicking() || self.blocks.is_empty(), "not tested: {:?}", self.blocks);
    }
}
