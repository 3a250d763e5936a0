//! JSON in and out. Records have their own reader and writer, which allocate nothing for each.

mod filter;
mod parse;
mod record_in;
mod record_out;

pub use self::{
    filter::{from_filter, to_filter},
    parse::{count_values, nearest, parse, parse_body, parse_filter, parse_query},
    record_in::{BatchIn, RecordIn, Scratch, TransactionIn},
    record_out::{JsonWriter, to_time},
};

#[cfg(test)]
mod tests;
