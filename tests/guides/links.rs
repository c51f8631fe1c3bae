//! Every relative link of the manual leads to a file, and to a heading if it names one.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::support::env::repository_path;

#[test]
fn every_relative_link_resolves() {
    let mut pages = pages_under(&repository_path("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(repository_path));
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages {
        for link in relative_links(&fs::read_to_string(&page).unwrap()) {
            checked += 1;
            if !resolves(&page, &link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
    assert!(checked >= 100, "found only {checked} links");
}

#[test]
fn a_link_to_a_missing_file_or_heading_does_not_resolve() {
    let page = repository_path("docs/status.md");
    assert!(resolves(&page, "run.md#terminals-signals-and-pid-1"));
    for link in ["missing.md", "run.md#missing", "#missing", "../LICENSE#missing"] {
        assert!(!resolves(&page, link), "{link}");
    }
}

fn pages_under(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

fn relative_links(markdown: &str) -> Vec<String> {
    let links = Parser::new_ext(markdown, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url),
        _ => None,
    });
    links.filter(|link| !link.contains("://")).map(|link| link.to_string()).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if anchor.is_empty() {
        return target.exists();
    }
    fs::read_to_string(target).is_ok_and(|text| anchors(&text).iter().any(|it| it == anchor))
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(markdown: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                let mut anchor = heading.to_lowercase().replace(' ', "-");
                anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
                anchors.push(anchor);
            }
            _ => {}
        }
    }
    anchors
}
