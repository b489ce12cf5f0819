//! The APIs, request validation and the engines that drive shards.
