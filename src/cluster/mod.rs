//! All that speaks to the API server.

pub mod landing;
pub mod longhorn;
pub mod operator;
