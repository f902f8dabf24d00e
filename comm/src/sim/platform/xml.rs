//! `SimGrid`'s platform files. Whatever isn't understood is refused, since a prediction that left it out would look as good as
//! one that didn't.

use std::{format, io::Read, path::Path, string::String, vec::Vec};

use roxmltree::{Document, Node, ParsingOptions};

use super::{Cluster, Link, Platform, PlatformBuilder, Wire, units};
use crate::{
    Error,
    allocation::check_available,
    sim::text::{self, excerpt},
};

const MOST_BYTES: u64 = 64 << 20;
/// About how many bytes the parsed document and its platform take for each byte of text.
const MEMORY_PER_BYTE: usize = 12;
/// The parser recurses, and no platform that can be read is a quarter as deep.
const DEEPEST: usize = 32;

/// A cause, and the place in the text that it is about.
type Fault = (usize, String);

impl Platform {
    /// Reads `SimGrid`'s XML, of up to 64 MiB: `<cluster>`s, or a `<zone routing="Full">` of `<host>`s, `<link>`s and
    /// `<route>`s. Any other element or attribute is an error that gives its name and line.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut text) = (path.as_ref(), String::new());
        let name = format!("{}", path.display());
        text::open(path, MOST_BYTES)?
            .read_to_string(&mut text)
            .map_err(|error| text::unreadable(&name, text.len(), error))?;
        Self::from_xml(&name, &text)
    }

    /// [`read`](Self::read) for text that you have. Errors call it `name`.
    pub fn from_xml(name: &str, text: &str) -> Result<Self, Error> {
        let locate = |(at, cause): Fault| {
            let breaks = text[..at].replace("\r\n", "\n").matches(['\n', '\r']).count();
            text::fault(name, Some(breaks as u64 + 1), cause)
        };
        if text.len() as u64 > MOST_BYTES {
            return Err(text::fault(name, None, text::too_long(MOST_BYTES)));
        }
        check_available(MEMORY_PER_BYTE * text.len(), format_args!("parsing {name}"))?;
        // The parser is stricter than SimGrid about blanks before and within the declaration, which says nothing of use.
        let body = text.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        let body = body.strip_prefix("<?xml").and_then(|rest| rest.split_once("?>")).map_or(body, |(_, rest)| rest);
        let skipped = &text[..text.len() - body.len()];
        let locate = |(at, cause): Fault| locate((skipped.len() + at, cause));
        check_depth(body).map_err(locate)?;
        let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
        let document = Document::parse_with_options(body, options).map_err(|error| {
            let (line, cause) = (error.pos().row as usize + skipped.matches('\n').count(), format!("{error}"));
            let (line, cause) = match cause.replace(&format!(" at {}", error.pos()), "") {
                bare if bare != cause => (line, bare),
                // The text ended too soon.
                _ => (text.lines().count().max(1), cause),
            };
            text::fault(name, Some(line as u64), format!("this isn't well-formed XML: {}", excerpt(&cause)))
        })?;
        let (root, mut builder) = (document.root_element(), PlatformBuilder::default());
        platform(&mut builder, Element(root))
            .map_err(|fault| builder.shortage.take().unwrap_or_else(|| locate(fault)))?;
        builder.finish(Some(name.into())).map_err(|cause| locate((root.range().start, cause)))
    }
}

/// Also refuses entities, which could nest or multiply the text behind its back.
fn check_depth(text: &str) -> Result<(), Fault> {
    use xmlparser::{ElementEnd, Token, Tokenizer};
    let mut depth = 0usize;
    for token in Tokenizer::from(text).map_while(Result::ok) {
        match token {
            Token::ElementEnd { end: ElementEnd::Open, .. } if depth < DEEPEST => depth += 1,
            Token::ElementEnd { end: ElementEnd::Open, span } => {
                return Err((span.start(), format!("elements are nested over the limit of {DEEPEST} deep")));
            }
            Token::ElementEnd { end: ElementEnd::Close(..), .. } => depth = depth.saturating_sub(1),
            Token::DtdStart { span, .. } => {
                return Err((
                    span.start(),
                    "declarations within <!DOCTYPE>, such as entities, aren't supported".into(),
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Element<'a>(Node<'a, 'a>);

impl<'a> Element<'a> {
    fn name(self) -> &'a str {
        self.0.tag_name().name()
    }

    fn fault(self, cause: String) -> Fault {
        (self.0.range().start, cause)
    }

    /// Checks that it has nothing but these attributes and these kinds of child, and returns the children.
    fn expect(self, attributes: &[&str], kinds: &[&str]) -> Result<Vec<Self>, Fault> {
        let (name, listed) =
            (self.name(), |names: &[&str]| if names.is_empty() { "none".into() } else { names.join(", ") });
        let is_known =
            |other: &roxmltree::Attribute<'_, '_>| other.namespace().is_none() && attributes.contains(&other.name());
        if let Some(other) = self.0.attributes().find(|other| !is_known(other)) {
            let (at, other, known) = (other.range().start, excerpt(other.name()), listed(attributes));
            return Err((at, format!("the attribute {other} of <{name}> isn't supported (those that are: {known})")));
        }
        let check = |child: Node<'a, 'a>| match child.text().map(str::trim) {
            _ if child.is_comment() => None,
            Some("") if child.is_text() => None,
            Some(words) if child.is_text() => {
                let source = &child.document().input_text()[child.range()];
                let at = child.range().start + source.len() - source.trim_start().len();
                Some(Err((at, format!("<{name}> holds the text {:?}, which means nothing there", excerpt(words)))))
            }
            _ if kinds.contains(&child.tag_name().name()) => Some(Ok(Self(child))),
            _ => {
                let (other, known) =
                    (excerpt(child.pi().map_or(child.tag_name().name(), |pi| pi.target)), listed(kinds));
                Some(Err(
                    Self(child).fault(format!("<{other}> isn't supported within <{name}> (those that are: {known})"))
                ))
            }
        };
        self.0.children().filter_map(check).collect()
    }

    fn optional<T>(self, name: &str, read: impl Fn(&'a str) -> Result<T, String>) -> Result<Option<T>, Fault> {
        let read = |attribute: roxmltree::Attribute<'a, 'a>| {
            let explain = |cause| format!("{name}={:?} of <{}> {cause}", excerpt(attribute.value()), self.name());
            read(attribute.value()).map_err(|cause| (attribute.range().start, explain(cause)))
        };
        self.0.attribute_node(name).map(read).transpose()
    }

    fn required<T>(self, name: &str, read: impl Fn(&'a str) -> Result<T, String>) -> Result<T, Fault> {
        self.optional(name, read)?.ok_or_else(|| self.fault(format!("<{}> needs the attribute {name}", self.name())))
    }

    fn cores(self) -> Result<usize, Fault> {
        Ok(self.optional("core", |text| text.trim().parse().map_err(|_| "isn't a whole number".into()))?.unwrap_or(1))
    }

    /// The link that three of its attributes describe.
    fn link(self, [bandwidth, latency, sharing]: [&str; 3], usual: &'a str) -> Result<Link, Fault> {
        let sharing = self.optional(sharing, one_of(&["SHARED", "SPLITDUPLEX", "FATPIPE"]))?.unwrap_or(usual);
        let (bandwidth, latency) = (self.required(bandwidth, units::bandwidth)?, self.optional(latency, units::time)?);
        let wire = Wire { bandwidth, latency: latency.unwrap_or(0.0), is_fatpipe: sharing == "FATPIPE" };
        Ok(Link { wire, is_duplex: sharing == "SPLITDUPLEX" })
    }

    fn optional_link(self, names: [&str; 3], usual: &'a str) -> Result<Option<Link>, Fault> {
        names.iter().any(|name| self.0.has_attribute(*name)).then(|| self.link(names, usual)).transpose()
    }
}

fn one_of<'a>(choices: &[&str]) -> impl Fn(&'a str) -> Result<&'a str, String> {
    move |text| {
        choices.contains(&text).then_some(text).ok_or_else(|| format!("isn't supported; use {}", choices.join(" or ")))
    }
}

fn platform(builder: &mut PlatformBuilder, root: Element<'_>) -> Result<(), Fault> {
    if root.name() != "platform" {
        return Err(root.fault(format!("the outermost element is <{}>, and must be <platform>", excerpt(root.name()))));
    }
    let children = root.expect(&["version"], &["zone", "AS", "cluster"])?;
    // Versions before these have other units, and other meanings for the same names.
    root.required("version", one_of(&["4.1", "4", "4.0"]))?;
    children
        .into_iter()
        .try_for_each(|child| if child.name() == "cluster" { cluster(builder, child) } else { zone(builder, child) })
}

fn zone(builder: &mut PlatformBuilder, zone: Element<'_>) -> Result<(), Fault> {
    zone.required("routing", one_of(&["Full", "full"]))?;
    let mut children = zone.expect(&["id", "routing"], &["host", "link", "route", "cluster"])?;
    children.sort_by_key(|child| child.name() == "route");
    children.into_iter().try_for_each(|child| {
        let added = match child.name() {
            "host" => {
                child.expect(&["id", "speed", "core"], &[])?;
                builder.add_host(
                    child.required("id", Ok)?,
                    child.required("speed", units::speed)?,
                    child.cores()?,
                    None,
                )
            }
            "link" => {
                child.expect(&["id", "bandwidth", "latency", "sharing_policy"], &[])?;
                builder.add_link(
                    child.required("id", Ok)?,
                    child.link(["bandwidth", "latency", "sharing_policy"], "SHARED")?,
                )
            }
            "route" => return route(builder, child),
            _ => return cluster(builder, child),
        };
        added.map_err(|cause| child.fault(cause))
    })
}

fn route(builder: &mut PlatformBuilder, route: Element<'_>) -> Result<(), Fault> {
    let wires = |step: Element<'_>| {
        step.expect(&["id", "direction"], &[])?;
        let name = step.required("id", Ok)?;
        let [up, down] = builder.wires_of(name).map_err(|cause| step.fault(cause))?;
        match step.optional("direction", one_of(&["UP", "DOWN", "NONE"]))? {
            Some("UP") if up != down => Ok([up, down]),
            Some("DOWN") if up != down => Ok([down, up]),
            None | Some("NONE") if up == down => Ok([up, down]),
            _ => Err(step
                .fault(format!("link {name:?} needs direction UP or DOWN if it is SPLITDUPLEX, and none otherwise"))),
        }
    };
    let steps = route.expect(&["src", "dst", "symmetrical"], &["link_ctn"])?;
    let wires = steps.into_iter().map(wires).collect::<Result<Vec<_>, _>>()?;
    let both = !matches!(route.optional("symmetrical", one_of(&["YES", "NO", "yes", "no"]))?, Some("NO" | "no"));
    let (from, to) = (route.required("src", Ok)?, route.required("dst", Ok)?);
    builder.add_route(from, to, &wires, both).map_err(|cause| route.fault(cause))
}

fn cluster(builder: &mut PlatformBuilder, element: Element<'_>) -> Result<(), Fault> {
    let (own, backbone) = (["bw", "lat", "sharing_policy"], ["bb_bw", "bb_lat", "bb_sharing_policy"]);
    let others = ["id", "prefix", "suffix", "radical", "speed", "core", "topology", "loopback_bw", "loopback_lat"];
    element.optional("topology", one_of(&["FLAT"]))?;
    element.expect(&[&others[..], &own, &backbone].concat(), &[])?;
    element.required("lat", Ok)?;
    // SimGrid takes FATPIPE here for SHARED, so either reading would mislead someone.
    element.optional("sharing_policy", one_of(&["SPLITDUPLEX", "SHARED"]))?;
    let cluster = Cluster {
        prefix: element.optional("prefix", Ok)?.unwrap_or_default().into(),
        suffix: element.optional("suffix", Ok)?.unwrap_or_default().into(),
        numbers: element.required("radical", |list| list.split(',').map(run).collect())?,
        speed: element.required("speed", units::speed)?,
        cores: element.cores()?,
        link: element.link(own, "SPLITDUPLEX")?,
        backbone: element.optional_link(backbone, "SHARED")?,
        loopback: element.optional_link(["loopback_bw", "loopback_lat", ""], "FATPIPE")?,
    };
    builder.add_cluster(&cluster).map_err(|cause| element.fault(cause))
}

/// `7` or `3-9`, as its first number and its length.
fn run(text: &str) -> Result<(u64, u64), String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|number| number.trim().parse::<u64>()) {
        [Ok(first), Ok(last)] if first <= last => Ok((first, (last - first).saturating_add(1))),
        _ => Err("isn't a list of whole numbers and rising ranges, such as 0-15,20".into()),
    }
}
