#!/usr/bin/env bash
# Takes what Cargo gives rustdoc for a library's doctests, and documents the library as JSON in JSON_DIR.
set -eu
words=()
while (($#)); do
    case $1 in
        --test) ;;
        --test-args | --test-run-directory) shift ;;
        *) words+=("$1") ;;
    esac
    shift
done
# Set for rustdoc alone, because build scripts watch it.
RUSTC_BOOTSTRAP=1 exec rustdoc "${words[@]}" -D warnings -Z unstable-options --output-format json -o "$JSON_DIR"
