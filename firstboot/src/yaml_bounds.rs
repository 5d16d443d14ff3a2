//! Refuses YAML that would cost far more to read than its size suggests.

use std::cell::Cell;
use std::fmt;
use std::mem::MaybeUninit;

use anyhow::{Result, bail};
use libyaml_rs::{
    YAML_MAPPING_END_EVENT, YAML_MAPPING_START_EVENT, YAML_NO_EVENT, YAML_SEQUENCE_END_EVENT,
    YAML_SEQUENCE_START_EVENT, yaml_event_delete, yaml_parser_delete, yaml_parser_initialize,
    yaml_parser_parse, yaml_parser_set_input_string,
};
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

const MAX_DEPTH: usize = 128;
/// About what any value takes in memory besides its text, and what a table takes more.
const VALUE_BYTES: usize = 32;
const TABLE_BYTES: usize = 640;

/// `memory` is how many bytes it may take with its aliases followed.
pub fn check(text: &str, memory: usize) -> Result<()> {
    if let Some(line) = first_line_too_deep(text) {
        bail!("it nests over {MAX_DEPTH} deep at line {line}");
    }
    let left = Cell::new(memory);
    Ok(yaml_serde::Deserializer::from_str(text).try_for_each(|it| Budget(&left).deserialize(it))?)
}

/// yaml_serde parses a whole document before it looks at the depth, and each token's time grows
/// with the brackets that are open. Its parser, asked directly, can be stopped.
#[allow(unsafe_code)]
fn first_line_too_deep(text: &str) -> Option<u64> {
    let (mut parser, mut event) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (parser, event, mut depth, mut line) = (parser.as_mut_ptr(), event.as_mut_ptr(), 0, 0);
    // SAFETY: each is initialised before it is read and deleted once, and none outlives `text`.
    unsafe {
        assert!(yaml_parser_initialize(parser).ok);
        yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        while depth <= MAX_DEPTH && yaml_parser_parse(parser, event).ok {
            let kind = (*event).type_;
            line = (*event).start_mark.line + 1;
            yaml_event_delete(event);
            match kind {
                YAML_SEQUENCE_START_EVENT | YAML_MAPPING_START_EVENT => depth += 1,
                YAML_SEQUENCE_END_EVENT | YAML_MAPPING_END_EVENT => depth -= 1,
                YAML_NO_EVENT => break,
                _ => {}
            }
        }
        yaml_parser_delete(parser);
    }
    (depth > MAX_DEPTH).then_some(line)
}

/// Walks a document with its aliases followed, and keeps nothing.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<usize>);

impl Budget<'_> {
    fn spend<E: Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.get().checked_sub(bytes);
        left.map(|left| self.0.set(left))
            .ok_or_else(|| E::custom("it holds too many values, or its aliases expand to too many"))
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.spend(VALUE_BYTES).and_then(|()| deserializer.deserialize_any(self))
    }
}

macro_rules! pass_over {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    pass_over!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64)
    );

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.spend(TABLE_BYTES)?;
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn deep_brackets_and_swollen_aliases_are_refused() {
        let check = |text: String| super::check(&text, 32 << 20).map_err(|it| it.to_string());
        let hidden = format!("{} # {}\n", "[".repeat(100), "]".repeat(100));
        assert!(check(hidden.repeat(10_000)).unwrap_err().contains("over 128 deep at line 2"));
        assert_eq!(check(format!("a: |\n{}", "  \\e[0m\n".repeat(2000))), Ok(()));
        for anchored in ["x".repeat(1 << 20), format!("[{}]", "{a: 1},".repeat(2000))] {
            let aliases = format!("a: &a {anchored}\nb: [{}]", "*a,".repeat(300));
            assert!(check(aliases).unwrap_err().contains("aliases expand"));
        }
    }
}
