//! CPython's objects, read from outside. Offsets are those of its 64-bit builds, 3.8 to 3.15.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::{Range, RangeInclusive};

use foldhash::HashMap;

use super::nodes::Role;
use crate::sensors::image::Image;
use crate::sensors::memory::{Memory, WORD};

const KNOWN_VERSIONS: RangeInclusive<u32> = 8..=15;

const TYPE: usize = 8;
const SIZE: usize = 16;
/// Before a container are two links of the collector's, and before those perhaps two words for its attributes.
const LINKS: usize = 16;

/// Of a string.
const STATE: usize = 32;
const IS_COMPACT_ASCII: usize = 3 << 5;

const TP_NAME: usize = 24;
const TP_BASIC_SIZE: usize = 32;
const TP_ITEM_SIZE: usize = 40;
const TP_DEALLOC: usize = 48;
const TP_FLAGS: usize = 168;
const TP_MEMBERS: usize = 240;
const TP_BASE: usize = 256;
const TP_DICT: usize = 264;
const TP_DICT_OFFSET: usize = 288;
/// Where the parts that only a class has may be.
const HEAP_TYPE_FIELDS: Range<usize> = 416..1024;

const HAS_INLINE_VALUES: usize = 1 << 2;
const HAS_MANAGED_WEAKREFS: usize = 1 << 3;
const HAS_MANAGED_DICT: usize = 1 << 4;
const IS_READY: usize = 1 << 12;
const IS_COLLECTED: usize = 1 << 14;
const IS_METATYPE: usize = 1 << 31;

/// More than this in a length means that the object changed under the reading.
const MAX_ITEMS: usize = 1 << 27;
const LONGEST_TEXT: usize = 1024;

pub(crate) fn is_interpreter(file: &str) -> bool {
    file.rsplit('/').next().is_some_and(|name| name.trim_start_matches("lib").starts_with("python"))
}

/// The minor version of a process's CPython, by the name of its program or library. The error is the name of one that is not known.
pub(crate) fn version(memory: &Memory) -> Result<Option<u32>, String> {
    let names = Image::all(memory).filter(|image| is_interpreter(image.path)).map(|image| image.name());
    let Some((name, version)) = names
        .filter_map(|name| Some((name, name.split_once("python3.")?.1)))
        .find(|(_, rest)| rest.starts_with(char::is_numeric))
    else {
        return Ok(None);
    };
    // Letters after the number mark a build with other objects, such as a free-threaded one.
    let minor = version.split(['.', ' ']).next().and_then(|minor| minor.parse().ok());
    minor.filter(|minor| KNOWN_VERSIONS.contains(minor)).map(Some).ok_or(name.into())
}

/// The built-in type that decides how an object is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Dict,
    List,
    Tuple,
    Text,
    /// It holds no pointer.
    Plain,
    Weak,
    Module,
    Type,
    Code,
    Function,
    Cell,
    /// An entry of an `lru_cache`, in its list by age.
    CacheLink,
    Other,
}

/// The types whose length or cap can be read, and tasks. Any subclass counts as its base.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Collection {
    List,
    Dict,
    Set,
    Deque,
    FunctionCache,
    /// These two are classes in Python, so another class may have the same name. Their attributes tell.
    Cachetools,
    Queue,
    Task,
}

impl Collection {
    fn named(type_name: &str) -> Option<Self> {
        Some(match type_name {
            "list" => Self::List,
            "dict" => Self::Dict,
            "set" => Self::Set,
            "collections.deque" => Self::Deque,
            "functools._lru_cache_wrapper" => Self::FunctionCache,
            "Cache" => Self::Cachetools,
            "Queue" => Self::Queue,
            "_asyncio.Task" => Self::Task,
            _ => return None,
        })
    }
}

pub(super) struct Type {
    address: usize,
    pub number: u16,
    /// The bytes of its objects' blocks that come before the object.
    pub header: usize,
    pub name: String,
    pub shape: Shape,
    /// Whether it has fields of an extension's, among which may be padding and borrowed pointers.
    pub is_foreign: bool,
    pub is_of_ctypes: bool,
    pub collection: Option<Collection>,
    flags: usize,
    basic_size: usize,
    item_size: usize,
}

impl Type {
    /// Whether Python's collector looks into its objects.
    pub fn is_collected(&self) -> bool {
        self.flags & IS_COLLECTED != 0
    }
}

#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    pub address: usize,
    pub kind: &'a Type,
}

pub(super) struct Python<'a> {
    pub memory: &'a Memory<'a>,
    pub minor: u32,
    /// By their numbers, and the number of what is at each address that has been tried.
    types: Vec<OnceCell<Box<Type>>>,
    type_count: Cell<usize>,
    numbers: RefCell<HashMap<usize, Option<u16>>>,
}

impl<'a> Python<'a> {
    pub fn new(memory: &'a Memory, minor: u32) -> Option<Self> {
        let types = || (0..Role::MOST_TYPES).map(|_| OnceCell::new()).collect();
        KNOWN_VERSIONS.contains(&minor).then(|| Self {
            memory,
            minor,
            types: types(),
            type_count: 0.into(),
            numbers: RefCell::default(),
        })
    }

    fn word(&self, address: usize) -> usize {
        self.memory.word(address)
    }

    /// The object's count of references. The upper bits are flags in later versions.
    pub fn references(&self, address: usize) -> u32 {
        self.word(address) as u32
    }

    pub fn object_at(&self, address: usize) -> Option<Object<'_>> {
        let head = self.word(address);
        let is_count = (1..1 << 22).contains(&head) || head as u32 >= 999_999_999 && (head >> 32) as u16 == 0;
        let kind =
            (is_count && address.is_multiple_of(WORD)).then(|| self.type_at(self.word(address + TYPE)))??;
        Some(Object { address, kind })
    }

    /// The object that a block of `malloc`'s is.
    pub fn object_in(&self, block: &Range<usize>) -> Option<Object<'_>> {
        [0, LINKS, 2 * LINKS].into_iter().filter(|offset| offset + SIZE <= block.len()).find_map(|offset| {
            // A compact string is smaller than its type says.
            let fits =
                |kind: &Type| kind.shape == Shape::Text || offset + kind.basic_size <= block.len() + WORD;
            self.object_at(block.start + offset)
                .filter(|object| object.kind.header == offset && fits(object.kind))
        })
    }

    /// For an object whose block is not known.
    pub fn extent(&self, Object { address, kind }: &Object) -> Range<usize> {
        let items = if kind.shape == Shape::Tuple { self.length(*address) * kind.item_size } else { 0 };
        address - kind.header
            ..address + if kind.shape == Shape::Text { 3 * WORD } else { kind.basic_size + items }
    }

    /// What it asked its allocator for, or about that.
    pub fn size(&self, Object { address, kind }: &Object) -> usize {
        let (length, text_width) = (self.word(address + SIZE), self.word(address + STATE) >> 2 & 7);
        let items = match kind.shape {
            Shape::Text => length.saturating_mul(text_width),
            Shape::Tuple => self.length(*address) * kind.item_size,
            _ if kind.name == "bytes" => length,
            _ => 0,
        };
        items.saturating_add(kind.header + kind.basic_size)
    }

    fn header(&self, flags: usize) -> usize {
        let managed = match self.minor {
            ..=10 => 0,
            11 => HAS_MANAGED_DICT,
            _ => HAS_MANAGED_DICT | HAS_MANAGED_WEAKREFS,
        };
        LINKS * (usize::from(flags & IS_COLLECTED != 0) + usize::from(flags & managed != 0))
    }

    fn length(&self, address: usize) -> usize {
        Some(self.word(address + SIZE)).filter(|length| *length < MAX_ITEMS).unwrap_or(0)
    }

    #[inline]
    pub fn numbered_type(&self, number: u16) -> Option<&Type> {
        self.types[usize::from(number)].get().map(Box::as_ref)
    }

    fn type_at(&self, address: usize) -> Option<&Type> {
        if let Some(known) = self.numbers.borrow().get(&address) {
            return self.numbered_type((*known)?);
        }
        self.memory.mappings.containing(address).filter(|_| self.word(address + TP_FLAGS) & IS_READY != 0)?;
        let kind = self.read_type(address).zip(self.types.get(self.type_count.get()));
        let kind = kind.map(|(kind, place)| &**place.get_or_init(|| kind.into()));
        self.type_count.set(self.type_count.get() + usize::from(kind.is_some()));
        // What is no type may be any of millions of words.
        if kind.is_some() || self.numbers.borrow().len() < 2 * Role::MOST_TYPES {
            self.numbers.borrow_mut().insert(address, kind.map(|kind| kind.number));
        }
        kind
    }

    /// The type of a type's type is sooner or later `type`, which is its own.
    fn read_type(&self, address: usize) -> Option<Type> {
        let mut metatypes =
            std::iter::successors(Some(address), |kind| Some(self.word(kind.wrapping_add(TYPE))))
                .skip(1)
                .take(5);
        let flags = self.word(address + TP_FLAGS);
        let is_type = flags & IS_READY != 0
            && self.word(self.word(address + TYPE).wrapping_add(TP_FLAGS)) & IS_METATYPE != 0
            && metatypes.any(|kind| kind != 0 && self.word(kind.wrapping_add(TYPE)) == kind);
        let name = |kind: usize| self.c_string(self.word(kind + TP_NAME));
        let shape = |kind| match name(kind).as_str() {
            "dict" => Some(Shape::Dict),
            "list" => Some(Shape::List),
            "tuple" => Some(Shape::Tuple),
            "str" => Some(Shape::Text),
            "bytes" | "int" | "float" if kind == address => Some(Shape::Plain),
            "weakref" | "weakproxy" | "weakcallableproxy" => Some(Shape::Weak),
            "weakref.ReferenceType" | "weakref.ProxyType" | "weakref.CallableProxyType" => Some(Shape::Weak),
            "module" => Some(Shape::Module),
            "type" => Some(Shape::Type),
            "code" => Some(Shape::Code),
            "function" => Some(Shape::Function),
            "cell" => Some(Shape::Cell),
            _ => None,
        };
        // Only a built-in type, which derives from `object` alone, is known by its name.
        let is_built_in = |kind: &usize| self.word(kind + TP_FLAGS) & 1 << 9 == 0;
        let is_foreign = |kind: usize| {
            let code = self.memory.mappings.containing(self.word(kind + TP_DEALLOC));
            code.and_then(|code| code.path.as_deref())
                .is_some_and(|file| !is_interpreter(file) && !file.contains("/lib-dynload/"))
        };
        let is_a_name = |name: String| {
            !name.is_empty()
                && !name.contains(|letter: char| letter.is_control() || letter == char::REPLACEMENT_CHARACTER)
        };
        (is_type && is_a_name(name(address))).then(|| Type {
            address,
            number: self.type_count.get() as u16,
            header: self.header(flags),
            is_foreign: self.bases(address).any(is_foreign),
            is_of_ctypes: self.bases(address).any(|base| name(base) == "_ctypes._CData"),
            collection: self.bases(address).find_map(|base| Collection::named(&name(base))),
            name: name(address),
            shape: match name(address).as_str() {
                "functools._lru_list_elem" => Shape::CacheLink,
                _ => self.bases(address).filter(is_built_in).find_map(shape).unwrap_or(Shape::Other),
            },
            flags,
            basic_size: self.word(address + TP_BASIC_SIZE).min(MAX_ITEMS),
            item_size: self.word(address + TP_ITEM_SIZE).min(WORD),
        })
    }

    fn bases(&self, kind: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(kind), |kind| Some(self.word(kind + TP_BASE)).filter(|base| *base != 0))
            .take(64)
    }

    fn c_string(&self, address: usize) -> String {
        let bytes = (0..LONGEST_TEXT)
            .map(|index| self.memory.byte(address.wrapping_add(index)))
            .take_while(|byte| *byte != 0);
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }

    pub fn name_of_type(&self, kind: &Object) -> String {
        self.c_string(self.word(kind.address + TP_NAME))
    }

    /// Whether a `str` is interned, as the names in code are and text that a program has read is not.
    pub fn is_interned(&self, text: usize) -> bool {
        self.word(text + STATE) & 3 != 0
    }

    /// A compact `str`.
    pub fn text(&self, address: usize) -> Option<String> {
        self.object_at(address).filter(|object| object.kind.shape == Shape::Text)?;
        let (state, length) = (self.word(address + STATE), self.length(address));
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state >> 5 & 1 == 1, state >> 6 & 1 == 1);
        let start = address + [[72, 48], [56, 40]][usize::from(self.minor >= 12)][usize::from(is_ascii)];
        let character = |index: usize| {
            let bytes = (0..width).rev().map(|byte| self.memory.byte(start + index * width + byte));
            char::from_u32(bytes.fold(0, |code, byte| code << 8 | u32::from(byte)))
        };
        (is_compact && length <= LONGEST_TEXT).then(|| (0..length).map(character).collect())?
    }

    pub fn items(&self, Object { address, kind }: &Object) -> Range<usize> {
        let is_list = kind.shape == Shape::List;
        // Since 3.14 a tuple keeps its hash before its items.
        let start =
            if is_list { self.word(address + 24) } else { address + if self.minor >= 14 { 32 } else { 24 } };
        start..start.saturating_add(WORD * self.length(*address))
    }

    /// Where a long list or dict has its items now. A process that runs on moves them as it adds more, and all that is kept
    /// there would then seem lost. `None` for other objects, which seldom move much.
    pub fn refresh_items(&self, object: &Object) -> Option<usize> {
        const LONG: usize = 64;
        let Object { address, kind } = *object;
        ([Shape::List, Shape::Dict].contains(&kind.shape) && self.length(address) >= LONG).then_some(())?;
        self.memory.refresh(address..address + 6 * WORD);
        let [array, _] = self.arrays(object);
        // A freed object's words could lead anywhere, even into a device's memory.
        let is_plausible = self.object_at(address).is_some_and(|now| now.kind.number == kind.number)
            && self.memory.mappings.containing(array).is_none_or(|mapping| mapping.path.is_none());
        (is_plausible && self.memory.mappings.may_contain(array)).then_some(())?;
        let items = match kind.shape {
            Shape::List => self.items(object),
            _ => {
                self.memory.refresh(array..array + 5 * WORD);
                let (count, first, size) = self.layout_of_keys(array);
                first..first + count * size
            }
        };
        self.memory.refresh(items);
        Some(array)
    }

    /// The words of `block` that may be references. The collector's links, which join every container to every
    /// other, are not, and neither is what a weak reference points to.
    pub fn strong_parts(&self, Object { address, kind }: &Object, block: Range<usize>) -> [Range<usize>; 3] {
        let (before, body) =
            (block.start..address.saturating_sub(LINKS).max(block.start), address + TYPE..block.end);
        match kind.shape {
            Shape::Plain => [0..0, 0..0, 0..0],
            Shape::Text if self.word(address + STATE) & IS_COMPACT_ASCII == IS_COMPACT_ASCII => {
                [0..0, 0..0, 0..0]
            }
            // Only the first byte of its state is set, which can turn a stale pointer into a good one.
            Shape::Text => [
                before,
                body.start..address + SIZE,
                address + STATE + WORD..body.end.min(address + kind.basic_size),
            ],
            Shape::Code => [before, body.start..body.end.min(address + kind.basic_size), 0..0],
            // Its referent is at 16, its callback at 24, and its neighbours in the referent's list at 40 and 48.
            Shape::Weak => [before, address + 24..address + 32, address + 56..body.end],
            // Its neighbours come first. One stale pointer to an entry would otherwise lead to them all.
            Shape::CacheLink => [before, address + 32..body.end, 0..0],
            _ => [before, body, 0..0],
        }
    }

    pub fn referent(&self, weak_reference: &Object) -> usize {
        self.word(weak_reference.address + SIZE)
    }

    /// The blocks that hold an object's items, whose spare room has stale pointers.
    pub fn arrays(&self, object: &Object) -> [usize; 2] {
        match object.kind.shape {
            Shape::Dict => [32, 40].map(|offset| self.word(object.address + offset)),
            Shape::List => [self.items(object).start, 0],
            _ => [self.values(object).unwrap_or(0), 0],
        }
    }

    /// Visits the keys and values of a dict, or of the attributes that an instance keeps without one.
    pub fn entries(&self, object: &Object, mut visit: impl FnMut(usize, usize)) {
        let (keys, values) = match (object.kind.shape, self.values(object)) {
            (Shape::Dict, _) => (self.word(object.address + 32), self.word(object.address + 40)),
            (_, Some(values)) => (self.shared_keys(object.kind).unwrap_or(0), values),
            _ => return,
        };
        let (count, first, size) = self.layout_of_keys(keys);
        // Since 3.13, split values start with a word of counts.
        let split = Some(values)
            .filter(|values| *values != 0)
            .map(|values| values + WORD * usize::from(self.minor >= 13));
        for index in 0..count {
            let key = first + (index + 1) * size - 2 * WORD;
            let value = self.word(split.map_or(key + WORD, |values| values + index * WORD));
            if value != 0 {
                visit(self.word(key), value);
            }
        }
    }

    /// The number of entries in a dict's keys, the address of the first, and the size of each.
    fn layout_of_keys(&self, keys: usize) -> (usize, usize, usize) {
        let (count, first, size) = match self.minor {
            _ if keys == 0 => (0, 0, 0),
            ..=10 => {
                let slots = self.word(keys + 8).min(MAX_ITEMS);
                let index =
                    [0xFF, 0xFFFF].into_iter().position(|most| slots <= most).map_or(4, |power| 1 << power);
                (self.word(keys + 32), keys + 40 + slots * index, 3 * WORD)
            }
            _ => {
                let [index_bits, kind] = [9, 10].map(|offset| self.memory.byte(keys + offset));
                (
                    self.word(keys + 24),
                    keys + 32 + (1 << index_bits.min(40)),
                    if kind == 0 { 3 * WORD } else { 2 * WORD },
                )
            }
        };
        (if count < MAX_ITEMS { count } else { 0 }, first, size)
    }

    fn values(&self, Object { address, kind }: &Object) -> Option<usize> {
        let values = match self.minor {
            _ if kind.flags & HAS_MANAGED_DICT == 0 => 0,
            ..=10 => 0,
            11 => self.word(address - 4 * WORD),
            // A tagged pointer, in the place of its dict.
            12 => Some(self.word(address - 3 * WORD)).filter(|word| word & 1 == 1).map_or(0, |word| word + 1),
            _ => {
                let inline = address + kind.basic_size;
                if kind.flags & HAS_INLINE_VALUES != 0 && self.memory.byte(inline + 3) != 0 {
                    inline
                } else {
                    0
                }
            }
        };
        (values != 0).then_some(values)
    }

    /// They follow a class's name, its slots and its qualified name.
    fn shared_keys(&self, kind: &Type) -> Option<usize> {
        let is_name = |field: &usize| {
            self.object_at(self.word(*field)).is_some_and(|object| object.kind.shape == Shape::Text)
        };
        let name = HEAP_TYPE_FIELDS.step_by(WORD).map(|offset| kind.address + offset).find(is_name)?;
        Some(self.word(name + 3 * WORD))
    }

    /// The address of its `__dict__`, or 0.
    pub fn namespace(&self, Object { address, kind }: &Object) -> usize {
        match self.word(kind.address + TP_DICT_OFFSET) as isize {
            _ if kind.shape == Shape::Type => self.word(address + TP_DICT),
            _ if self.minor >= 11 && kind.flags & HAS_MANAGED_DICT != 0 => self.word(address - 3 * WORD),
            offset @ 1.. => self.word(address + offset as usize),
            _ => 0,
        }
    }

    /// The name and offset of each attribute that is a field, as `__slots__` are.
    pub fn members(&self, kind: &Type) -> impl Iterator<Item = (String, usize)> {
        const MEMBER: usize = 40;
        let tables =
            self.bases(kind.address).map(|base| self.word(base + TP_MEMBERS)).filter(|table| *table != 0);
        let members = tables.flat_map(|table| {
            (table..).step_by(MEMBER).take(1024).take_while(|member| self.word(*member) != 0)
        });
        members.map(|member| (self.c_string(self.word(member)), self.word(member + 16)))
    }

    /// The address of the field of this name.
    pub fn field(&self, object: &Object, name: &str) -> Option<usize> {
        self.members(object.kind)
            .find(|(member, _)| member == name)
            .map(|(_, offset)| object.address + offset)
    }

    /// An instance's attribute, whether or not it has a dict for them.
    pub fn attribute(&self, instance: &Object, name: &str) -> Option<Object<'_>> {
        let in_dict = || self.get(&self.object_at(self.namespace(instance))?, name);
        self.object_at(self.get(instance, name).or_else(in_dict)?)
    }

    /// The value of an `int` that is positive and below 2⁶⁰. Its digits have 30 bits each.
    pub fn positive_integer(&self, Object { address, kind }: &Object) -> Option<u64> {
        let head = self.word(address + SIZE);
        // Since 3.12 the low bits of the number of digits are a sign, and 0 is positive.
        let digits = if self.minor >= 12 { (head & 3 == 0).then_some(head >> 3)? } else { head };
        let word = self.word(address + SIZE + WORD) as u64;
        let (low, high) = (word & u64::from(u32::MAX), word >> 32);
        (kind.name == "int" && (1..=2).contains(&digits)).then_some(if digits == 1 {
            low
        } else {
            low | high << 30
        })
    }

    /// The value of a dict at a key that is text, or of an attribute that an instance keeps without a dict.
    pub fn get(&self, dict: &Object, name: &str) -> Option<usize> {
        let mut found = None;
        self.entries(dict, |key, value| {
            if found.is_none()
                && self.length(key) == name.len()
                && self.text(key).is_some_and(|key| key == name)
            {
                found = Some(value);
            }
        });
        found
    }
}
