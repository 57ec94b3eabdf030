//! Describing where the fields of a struct lie.

/// Returns a line for each field of a struct, with its size and its offset. It does not compile if a field is left out.
///
/// | form | the lines call things | for |
/// |---|---|---|
/// | `layout!(Type: a, b)` | by their names | A struct whose names are public, as in the C header |
/// | `layout!(Type as "label", { a: "label", b: "label" })` | by their labels | A struct whose bytes alone are public |
///
/// Either form may end with `; spare c, d`. Those fields are room to grow into, and get no line.
#[macro_export]
macro_rules! layout {
    ($type:ident: $($field:ident),+ $(; spare $($spare:ident),+)?) => {
        $crate::layout!($type as stringify!($type), { $($field: stringify!($field)),+ } $(; spare $($spare),+)?)
    };
    ($type:ident as $type_label:expr, { $($field:ident: $label:expr),+ $(,)? } $(; spare $($spare:ident),+)?) => {{
        fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
            size_of::<F>()
        }

        // A pattern without `..` must name every field.
        let _ = |$type { $($field: _,)+ $($($spare: _,)+)? }: $type| ();

        vec![$({
            let size = size_of_field(|value: &$type| &value.$field);
            let offset = std::mem::offset_of!($type, $field);
            format!("{}.{} has {size} bytes at {offset}", $type_label, $label)
        }),+]
    }};
}
