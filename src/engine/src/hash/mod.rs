//! Finding rows by their keys: hash functions, tables, bitmaps and filters.

mod bitmap;
mod bloom;
mod chained;
mod direct;
mod distinct;
mod extent;
mod key;
mod perfect;
mod runtime_filter;
mod table;
mod trial;

pub(crate) use bitmap::{Bitmap, BitmapBuilder, Range};
pub(crate) use bloom::{BloomBuilder, BloomFilter, BloomOnTrial, GrowingBloom};
pub(crate) use chained::ChainedIndex;
pub(crate) use direct::{DirectBits, DirectIndex};
pub(crate) use distinct::DistinctRows;
pub(crate) use extent::{Extent, MAX_AXES, SharedExtent};
pub use key::KeyShape;
pub(crate) use key::{Hasher, same_words, with_equality};
pub(crate) use perfect::{PerfectHash, PerfectHashBuilder, is_worth, split_complete};
pub use runtime_filter::RuntimeFilter;
pub(crate) use table::{BUCKET_WORDS, Hit, Lookup, ROOMY, Region, TIGHT, Table, buckets_for};
pub(crate) use trial::Trial;
