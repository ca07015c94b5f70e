use perfscope_tracefs::{EventFormat, NoEnvironment, Printer};

use crate::sample;

const FIELDS: &str = "name=bash pid=1234 prio=-5 state=11 big=18446744073709551614 args={0x7,0x9} path=/a b;c tail=end \
                      addr=0a0000010000000000000000000000ff";

fn print(format: &EventFormat, payload: &[u8]) -> String {
    let mut out = Vec::new();
    Printer::new(format).print(payload, &mut NoEnvironment, &mut out);
    String::from_utf8_lossy(&out).into_owned()
}

#[test]
fn print_fmt_is_followed() {
    assert_eq!(
        print(&sample::format(), &sample::payload()),
        "name=bash pid=1234 prio=-05 state=S|D+ path=/a b;c"
    );
    for (print_fmt, text) in [
        (
            r#""%u %hhx %#o %+d %5d|%-5d|", REC->prio, REC->prio, 8, 1, 2, 3"#,
            "4294967291 fb 010 +1     2|3    |",
        ),
        (r#""%lld %llu", REC->args[0] - 8, (u64)(REC->prio >> 1 < 1U)"#, "4294967295 0"),
        ("\"%.*s %*d\"\n \" %c\", 2, REC->name, 3, 1, 65", "ba   1 A"),
        (r#""%s", __print_flags(REC->state, ",", { 1, "A" }, { UNKNOWN, "B" })"#, "A,0xa"),
        (
            r#""%s %s", __print_symbolic(REC->prio, { -5, "EIO" }), __print_symbolic(REC->pid, { 1, "A" })"#,
            "EIO 0x4d2",
        ),
        (
            r#""%s %s", __print_hex(REC->addr, 2), __print_array(REC->args, 2, sizeof(u32))"#,
            "0a 00 {0x7,0x9}",
        ),
        (
            r#""%pI4 %pI6c %pM %*phC", REC->addr, REC->addr, &REC->addr[10], 2, REC->addr"#,
            "10.0.0.1 a00:1::ff 00:00:00:00:00:ff 0a:00",
        ),
        (r#""%pU %*pbl", REC->addr, 8, REC->args"#, "0a000001-0000-0000-0000-0000000000ff 0-2"),
        (r#""%p %p %pS", (void *)REC->big, NULL, (void *)16"#, "0xfffffffffffffffe (nil) 0x10"),
        (
            r#""page=%p pfn=%d", (struct page *)vmemmap_base + REC->pid, REC->pid"#,
            "page=? pfn=1234",
        ),
        (r#""%u ms", jiffies_to_msecs(REC->pid)"#, FIELDS),
        (r#""%d", 1 / (REC->pid - 1234)"#, FIELDS),
        (r#""%d", system("true", REC->pid)"#, FIELDS),
        ("nonsense (", FIELDS),
    ] {
        assert_eq!(print(&sample::printed_as(print_fmt), &sample::payload()), text, "{print_fmt}");
    }
}

#[test]
fn a_field_that_the_payload_lacks_is_not_shown_as_zero() {
    assert!(
        print(&sample::format(), &sample::payload()[..28])
            .starts_with("name=bash pid=1234 prio=? ")
    );
}
