//! An expression, then a NUL and the payload to run it on.
#![no_main]

use std::sync::LazyLock;

use perfscope_tracefs::{EventFormat, Expression, Input, Layout, NoEnvironment, Scope};

static FORMAT: LazyLock<EventFormat> = LazyLock::new(|| {
    let text = include_bytes!("../seeds/format_file/synthetic");
    EventFormat::parse("test", text, Layout::NATIVE).expect("the seed parses")
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (source, payload) =
        data.split_at(data.iter().position(|&byte| byte == 0).unwrap_or(data.len()));
    let source = String::from_utf8_lossy(source);
    let input = Input::new(payload).variables(&[7]);
    let scope = Scope::of(&FORMAT).with_variable("key");
    for compiled in [Expression::compile(&source, &scope), Expression::filter(&source, &FORMAT)] {
        let expression = match compiled {
            Ok(expression) => expression,
            Err(error) => {
                assert!(error.to_string().contains('^'));
                continue;
            }
        };
        assert!(!expression.to_string().is_empty());
        let _ = expression.eval_text(&input, &mut NoEnvironment, &mut Vec::new());
        // The kernel's spelling must mean the same.
        if let Some(spelling) = expression.kernel_filter() {
            let again = Expression::filter(spelling, &FORMAT).expect("the spelling compiles");
            assert_eq!(
                again.eval(&input, &mut NoEnvironment),
                expression.eval(&input, &mut NoEnvironment)
            );
        }
    }
});
