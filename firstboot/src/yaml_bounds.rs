//! Refuses YAML that would cost far more to read than its size suggests.

use std::cell::Cell;
use std::fmt;

use anyhow::{Result, ensure};
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

const MAX_OPEN_BRACKETS: usize = 1000;
const MAX_EXPANDED: usize = 256 << 20;
/// About what any value takes in memory, besides its text.
const VALUE_BYTES: usize = 16;

pub fn check(text: &str) -> Result<()> {
    // The parser's time for each token grows with the brackets that are open.
    let mut open = 0usize;
    for (line, number) in text.lines().zip(1..) {
        open = if line.starts_with("---") { 0 } else { open };
        for byte in line.bytes() {
            open = (open + usize::from(b"[{".contains(&byte)))
                .saturating_sub(b"]}".contains(&byte).into());
            ensure!(
                open <= MAX_OPEN_BRACKETS,
                "over {MAX_OPEN_BRACKETS} brackets are open at line {number}"
            );
        }
    }
    let left = Cell::new(MAX_EXPANDED);
    Ok(yaml_serde::Deserializer::from_str(text).try_for_each(|it| Budget(&left).deserialize(it))?)
}

/// Walks a document with its aliases followed, and keeps nothing.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<usize>);

impl Budget<'_> {
    fn spend<E: Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.get().checked_sub(bytes);
        left.map(|left| self.0.set(left))
            .ok_or_else(|| E::custom("its aliases expand to over 256 MiB"))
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
        let refusal = |text: String| super::check(&text).unwrap_err().to_string();
        assert!(refusal("[".repeat(100_000)).contains("brackets are open at line 1"));
        let aliases = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(300));
        assert!(refusal(aliases).contains("aliases expand"));
    }
}
