//! A sweep as JUnit XML: a test case for each trial.

use std::io::{self, Write};

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::Verdict;

/// XML 1.0 has no way to write most control characters.
fn printable(text: &str) -> String {
    let is_barred = |letter: char| letter.is_control() && letter != '\n' || matches!(letter, '\u{fffe}' | '\u{ffff}');
    text.replace(is_barred, "\u{fffd}")
}

/// Writes one suite. A trial whose fault never struck counts as skipped.
///
/// # Errors
/// Those of `out`.
pub fn write_junit(out: impl Write, verdicts: &[Verdict]) -> io::Result<()> {
    let count = |counts: fn(&Verdict) -> bool| verdicts.iter().filter(|verdict| counts(verdict)).count().to_string();
    let totals = [
        ("name", "fakeverbs sweep".into()),
        ("tests", count(|_| true)),
        ("failures", count(|verdict| !verdict.is_clean())),
        ("skipped", count(|verdict| verdict.is_clean() && verdict.struck.is_none())),
    ];
    let mut xml = Writer::new_with_indent(out, b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuite")
        .with_attributes(totals.iter().map(|(name, value)| (*name, value.as_str())))
        .write_inner_content(|xml| verdicts.iter().try_for_each(|verdict| write_case(xml, verdict)))?;
    xml.get_mut().write_all(b"\n")?;
    xml.get_mut().flush()
}

fn write_case(xml: &mut Writer<impl Write>, verdict: &Verdict) -> io::Result<()> {
    let (place, fault) = (printable(&verdict.trial.aim.innermost), printable(&verdict.trial.fault));
    let time = format!("{:.3}", verdict.took.as_secs_f64());
    let case =
        xml.create_element("testcase").with_attributes([("classname", &*place), ("name", &fault), ("time", &time)]);
    match (&verdict.problem, &verdict.struck) {
        (Some(problem), _) => case.write_inner_content(|xml| {
            let failure =
                xml.create_element("failure").with_attributes([("type", problem.kind), ("message", problem.kind)]);
            failure.write_text_content(BytesText::new(&printable(&verdict.describe(problem)))).map(drop)
        }),
        (None, None) => case.write_inner_content(|xml| {
            xml.create_element("skipped")
                .with_attribute(("message", "the run ended before this call"))
                .write_empty()
                .map(drop)
        }),
        (None, Some(_)) => case.write_empty(),
    }
    .map(drop)
}
