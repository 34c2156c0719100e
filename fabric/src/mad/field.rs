//! Fields at any bit of a big-endian structure, and the macro that lays them out as the specification's tables do.

/// A run of bits. Bit 0 is the top bit of byte 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    offset: usize,
    bits: usize,
    /// Its row in the table, which for a record is also its bit in a query's component mask.
    row: usize,
}

impl Field {
    /// The field in `row` of a table with these widths.
    pub const fn in_table(widths: &[usize], row: usize) -> Self {
        let (mut offset, mut before) = (0, 0);
        while before < row {
            offset += widths[before];
            before += 1;
        }
        Self { offset, bits: widths[row], row }
    }

    /// The same field, where its structure is embedded in a record as `outer`.
    pub const fn within(self, outer: Self) -> Self {
        Self { offset: outer.offset + self.offset, bits: self.bits, row: outer.row + self.row }
    }

    fn span(self) -> std::ops::Range<usize> {
        self.offset / 8..(self.offset + self.bits).div_ceil(8)
    }

    /// How far the field's lowest bit is from the end of its last byte.
    fn shift(self) -> usize {
        self.span().end * 8 - self.offset - self.bits
    }

    /// The largest value of a field of at most 64 bits.
    pub fn most(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    fn word(self, structure: &[u8]) -> u128 {
        self.bytes(structure).iter().fold(0, |word, byte| (word << 8) | u128::from(*byte))
    }

    /// The value of a field of at most 64 bits.
    pub fn get(self, structure: &[u8]) -> u64 {
        (self.word(structure) >> self.shift()) as u64 & self.most()
    }

    /// Sets a field of at most 64 bits to as many of `value`'s low bits as it has.
    pub fn set(self, structure: &mut [u8], value: impl Into<u64>) {
        let mask = u128::from(self.most()) << self.shift();
        let word = (self.word(structure) & !mask) | ((u128::from(value.into()) << self.shift()) & mask);
        self.bytes_mut(structure).copy_from_slice(&word.to_be_bytes()[16 - self.span().len()..]);
    }

    /// The bytes that the field lies in.
    pub fn bytes(self, structure: &[u8]) -> &[u8] {
        &structure[self.span()]
    }

    pub fn bytes_mut(self, structure: &mut [u8]) -> &mut [u8] {
        &mut structure[self.span()]
    }

    /// Sets the start of a field of whole bytes.
    pub fn fill(self, structure: &mut [u8], bytes: &[u8]) {
        self.bytes_mut(structure).iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    }

    /// Copies the field from one structure to another.
    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        if self.bits > 64 { self.fill(to, self.bytes(from)) } else { self.set(to, self.get(from)) }
    }

    /// Whether two structures agree in this field.
    pub fn agrees(self, a: &[u8], b: &[u8]) -> bool {
        if self.bits > 64 { self.bytes(a) == self.bytes(b) } else { self.get(a) == self.get(b) }
    }

    /// Whether a component mask names the field.
    pub fn is_in(self, components: u64) -> bool {
        components >> self.row & 1 != 0
    }

    /// The field's bit in a component mask.
    pub fn component(self) -> u64 {
        1 << self.row
    }
}

/// A module for each structure, with a [`Field`] for each row (its name, then its bits), `ALL` of them, and `SIZE`.
macro_rules! layouts {
    ($($(#[$doc:meta])* $structure:ident { $($field:ident $bits:literal),+ $(,)? })+) => {$(
        $(#[$doc])*
        pub mod $structure {
            use $crate::mad::Field;

            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Row { $($field),+ }
            const WIDTHS: &[usize] = &[$($bits),+];
            $(pub const $field: Field = Field::in_table(WIDTHS, Row::$field as usize);)+
            pub const ALL: &[Field] = &[$($field),+];
            /// In bytes.
            pub const SIZE: usize = (0 $(+ $bits)+) / 8;
        }
    )+};
}

pub(super) use layouts;

#[cfg(test)]
mod tests {
    use crate::mad::layout::{common, directed, path_record, port_counters, port_info};

    #[test]
    fn a_field_changes_only_its_own_bits() {
        let mut info = [0xff; 64];
        port_info::LMC.set(&mut info, 0b1010u8);
        assert_eq!((info[33], info[34], info[35]), (0xff, 0b1111_1010, 0xff));
        assert_eq!(port_info::LMC.get(&info), 0b010);

        let mut path = [0; 64];
        path_record::FLOW_LABEL.set(&mut path, 0xabcdeu32);
        assert_eq!(path[44..48], [0x0a, 0xbc, 0xde, 0]);
    }

    #[test]
    fn the_tables_add_up_to_the_specifications_sizes() {
        assert_eq!([common::SIZE, directed::SIZE], [24, 256]);
        assert_eq!([port_info::SIZE, path_record::SIZE, port_counters::SIZE], [64, 64, 44]);
    }
}
