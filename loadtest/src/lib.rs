//! A load generator for OpenAI-style and shardfleet gRPC servers.
