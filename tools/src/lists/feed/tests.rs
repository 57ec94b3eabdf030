use super::*;

const BOTH: &str = "192.0.2.0/25 2001:db8:7::/48";

fn ranges(text: &str, fields: &str) -> Result<String, String> {
    let fields = Vec::from_iter(fields.split_whitespace().map(String::from));
    let feed = parse(text, &fields).map_err(|Mistake { line, reason }| format!("line {line}: {reason}"))?;
    Ok(Vec::from_iter(feed.entries.iter().map(|(range, _)| range.to_string())).join(" "))
}

#[test]
fn each_published_form_gives_the_same_ranges() {
    for text in [
        "192.0.2.0/25\n2001:db8:7::/48",
        "\t192.0.2.0/25 # was 10.0.0.1\r\r2001:DB8:7::/48\r\n192.0.2.0/25\n",
        "; Expires: soon\n192.0.2.0/25 ; SBL1\n2001:db8:7::/48;SBL2 near 10.0.0.1\n",
        "// ours\n192.0.2.0/25 // like 10.0.0.1\n2001:db8:7::/48 - a spammer\n",
        "192.0.2.0/25\t9\n2001:db8:7::/48\t2\n",
        "192.0.2.0/25,NL,NL-NH,Amsterdam,\n,,,,\n2001:db8:7::/48,US,,,\n",
        "Our bans\n\"seen\",\"note\",\"range\"\n\"2024-01-05 12:00:00\",\"a, b\",\"192.0.2.0/25\"\n1.2.2024,,2001:db8:7::/48",
        "NL|192.0.2.0/25|4.2.0.192.example.net\nUS|2001:db8:7::/48|",
        "192.0.2.0-192.0.2.127\n2001:db8:7:: - 2001:db8:7:ffff:ffff:ffff:ffff:ffff\n",
        "Start\tEnd\tNetmask\n192.0.2.0\t192.0.2.127\t25\t900\n2001:db8:7::/48\n",
        "create a hash:net family inet\nadd a 192.0.2.0/25 timeout 5 comment \"x, nomatch\"\ncreate b hash:net\nadd b 2001:db8:7::/48",
        "\"a #1\",192.0.2.0/25\n\"say \"\"#\"\", twice\",2001:db8:7::/48 # 5\" disk",
        "note;range\n\"\";192.0.2.0/25\n# 10.0.0.1\n; a remark\n5\" disk;2001:db8:7::/48",
        "a,192.0.2.0/25\n; 10.0.0.1\n#10.0.0.1,10.0.0.2\nb,2001:db8:7::/48 # not, 10.0.0.1",
        "192.0.2.0/25;a\n; 10.0.0.1\n#10.0.0.1;b\n2001:db8:7::/48;c",
        r#"["192.0.2.0\/25", "2001:db8:7::/48"]"#,
        r#"{"at": "12:30:00", "v4": [{"net": "192.0.2.0/25", "n": 1.5}], "v6": [{"net6": "2001:db8:7::/48", "x": null}]}"#,
        "{\"cidr\":\"192.0.2.0/25\"}\n{\"cidr\":\"2001:db8:7::/48\"}\n{\"type\":\"metadata\",\"records\":2}\n",
        r#"{"192.0.2.0/25": {"score": 1}, "2001:db8:7::/48": {"score": 2}}"#,
    ] {
        assert_eq!(ranges(text, "").as_deref(), Ok(BOTH), "{text}");
    }
    assert_eq!(ranges("192.0.2.4 30\n192.0.2.9 8", "").unwrap(), "192.0.2.4/32 192.0.2.9/32", "these are scores");
    assert_eq!(ranges("192.0.2.1-192.0.2.4", "").unwrap(), "192.0.2.1/32 192.0.2.2/31 192.0.2.4/32");
    for empty in ["", "# none\n", "[ ]", "create a hash:net\n"] {
        assert_eq!(ranges(empty, "").as_deref(), Ok(""));
    }
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_with_its_line() {
    for (text, line, words) in [
        ("192.0.2.1\n192.0.2.0,192.0.2.255", 2, "several addresses"),
        ("192.0.2.1\n192.0.2.0;192.0.2.255", 2, "several addresses"),
        ("192.0.2.0 255.255.255.0", 1, "several addresses"),
        ("192.0.2.1,32\n192.0.2.0,24\n", 2, "write 192.0.2.0/24"),
        ("ripencc|XX|ipv4|198.51.100.0|256|20100101|allocated", 1, "write 198.51.100.0/24"),
        ("a|192.0.2.7|1|20100101\na|198.51.100.0|768|20100101", 2, "write 198.51.100.0/23 and 198.51.102.0/24"),
        ("ripencc|XX|ipv6|2001:db8::|32|20100101", 1, "write 2001:db8::/32"),
        ("192.0.2.7\n192.0.2.9\n198.51.100.0,24\n203.0.113.64,26", 3, "write 198.51.100.0/24"),
        ("198.51.100.0,24\n203.0.113.64,26\n192.0.2.7,24", 1, "write 198.51.100.0/24"),
        ("network,cc,prefix\n198.51.100.0,XX,24", 2, "write 198.51.100.0/24"),
        ("24,198.51.100.0", 1, "write 198.51.100.0/24"),
        ("198.51.100.0 XX 99 24", 1, "write 198.51.100.0/24"),
        ("[\n{\"network\":\"198.51.100.0\",\"length\":24}]", 2, "write 198.51.100.0/24"),
        (r#"[{"prefix_size":"24","network":"198.51.100.0"},{"network":"192.0.2.7"}]"#, 1, "write 198.51.100.0/24"),
        (r#"[{"network":{"first":"198.51.100.0"},"size":{"count":256.0}}]"#, 1, "write 198.51.100.0/24"),
        (r#"[["198.51.100.0",24]]"#, 1, "write 198.51.100.0/24"),
        (r#"{"198.51.100.0":24,"203.0.113.64":26}"#, 1, "write 198.51.100.0/24"),
        (r#"[["198.51.100.0","198.51.100.99"]]"#, 1, "Write 198.51.100.0-198.51.100.99"),
        ("note;range\na;198.51.100.0/24\n;203.0.113.64/26", 3, "or is a row"),
        (";203.0.113.64/26\na;198.51.100.0/24", 1, "or is a row"),
        ("foo,198.51.100.0/24\n#2 bar,203.0.113.64/26", 2, "or is a row"),
        ("bar #2,203.0.113.64/26\nfoo,198.51.100.0/24", 1, "or is a row"),
        ("#1,198.51.100.0/24\n#2,203.0.113.64/26", 1, "or is a row"),
        ("198.51.100.0/24,\"seen with\n192.0.2.1 today\"", 1, "not closed"),
        ("192.0.2.0 /24", 1, "without spaces"),
        ("192.0.2.1,a\nb,192.0.2.2", 2, "--field"),
        ("allow 192.0.2.1;", 1, "--field"),
        ("192.0.2.9-192.0.2.1", 1, "then the last"),
        ("192.0.2.1 - 9", 1, "then the last"),
        ("192.0.2.5/24", 1, "192.0.2.0/24 or 192.0.2.5"),
        ("192.0.2.1:27015", 1, "give an address"),
        ("192.0.2\n192.0.2.1", 1, "give an address"),
        ("example.org\n192.0.2.1", 1, "give an address"),
        ("192.0.2.1\r\n\r\nnonsense", 3, "give an address"),
        ("<html>\n<h1>Not found</h1>", 1, "give an address"),
        ("Bans\n<td>192.0.2.1</td>\n192.0.2.2", 2, "give an address"),
        ("// ours\n\n[\"192.0.2.300\"]", 3, "give an address"),
        ("0.0.0.0 ads.example.org", 1, "hosts file"),
        ("192.0.2.1 # net64: port=0", 1, "port=7777"),
        ("add bad 192.0.2.1\nadd good 192.0.2.2", 2, "\"good\""),
        ("add bad 192.0.2.0/24\nadd bad 192.0.2.1 nomatch", 2, "exception"),
        ("add bad 192.0.2.1,udp:53", 1, "give an address"),
        ("{\"deny\": [\"192.0.2.1\"],\n\"allow\": [\"192.0.2.2\"]}", 2, "\"allow\""),
        ("{\"ip\": \"192.0.2.1\"}\n{\"ip\": \"192.0.2.2\", \"via\": \"192.0.2.3\"}", 2, "\"via\""),
        ("{\"ip\": \"example.org\"}\n{\"ip\": \"192.0.2.2\"}", 1, "give an address"),
        ("{\"ip\": \"192.0.2.0\", \"prefix_len\": 24}", 1, "prefix length"),
        ("[\"192.0.2.1\",\n\"192.0.2.2\"", 2, "not whole JSON"),
        ("{\"error\": \"rate limit\"}", 1, "no address"),
    ] {
        let error = ranges(text, "").expect_err(text);
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(words), "{text}: {error}");
    }
}

#[test]
fn a_field_that_is_named_settles_it() {
    for (text, fields) in [
        ("10.0.0.1 192.0.2.0/25\n10.0.0.1 2001:db8:7::/48", "2"),
        ("Sensor,Source\n10.0.0.1,192.0.2.0/25\n10.0.0.1,2001:db8:7::/48", "source"),
        ("192.0.2.0/25,2001:db8:7::/48", "1 2"),
        ("note;range\n;192.0.2.0/25\n; a remark\na;2001:db8:7::/48", "range"),
        ("\t192.0.2.0/25\t10.0.0.1\na\t2001:db8:7::/48\t10.0.0.1", "2"),
        ("a 192.0.2.0/25\n# 10.0.0.1\nb 2001:db8:7::/48", "2"),
        ("add good 10.0.0.1\nadd bad 192.0.2.0/25\nadd bad6 2001:db8:7::/48", "bad bad6"),
        (r#"{"web": ["10.0.0.1"], "hooks": [{"net": "192.0.2.0/25"}, {"net": "2001:db8:7::/48"}]}"#, "hooks"),
        (r#"{"a": {"net": "10.0.0.1"}, "b": {"net": ["192.0.2.0/25", "2001:db8:7::/48"]}}"#, "b.net"),
    ] {
        assert_eq!(ranges(text, fields).as_deref(), Ok(BOTH), "{text}");
    }
}

#[test]
fn first_and_last_addresses_are_not_read_as_single_ones() {
    for (text, line) in [
        ("start,end\n192.0.2.7,192.0.2.7\n198.51.100.0,198.51.100.99", 3),
        ("end,start\n198.51.100.255,198.51.100.0", 2),
        (r#"[{"start":"198.51.100.0","end":"198.51.100.99"}]"#, 1),
    ] {
        let error = ranges(text, "start end").expect_err(text);
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains("first and last"), "{text}: {error}");
    }
    let unrelated = ranges("192.0.2.1,192.0.2.9\n192.0.2.7,192.0.2.2", "1 2").unwrap();
    assert_eq!(unrelated, "192.0.2.1/32 192.0.2.2/32 192.0.2.7/32 192.0.2.9/32");
}

#[test]
fn scores_and_ports_are_not_taken_for_sizes() {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut table, mut json) = (String::new(), String::new());
    for host in 0..=255 {
        let score = random.choice([1, 1, 1, 1, 2, 2, 3, 4, 5]).unwrap();
        let port = random.choice([22, 25, 80, 443, 1024]).unwrap();
        table += &format!("192.0.2.{host},{score},{port}\n");
        json += &format!(r#"{{"ip":"192.0.2.{host}","score":{score},"port":{port}}}"#);
    }
    for text in [table, json] {
        assert_eq!(ranges(&text, "").unwrap().matches("/32").count(), 256);
    }

    let feed = parse("192.0.2.0,24", &["1".to_owned()]).unwrap();
    assert_eq!(feed.notes, ["line 1: 192.0.2.0 is read as one address and not as 192.0.2.0/24, and so are the rest"]);
}

#[test]
fn damage_never_causes_a_panic() {
    let pieces = [
        "192.0.2.0",
        "::",
        "255.255.255.255",
        "0.0.0.0",
        "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
        "/",
        "24",
        "-",
        " ",
        ",",
        "\"",
        "\n",
        "#",
        "net64:",
        "add ",
        "{",
        "}",
        "[",
        "]",
        ":",
        "é",
    ];
    let mut random = fastrand::Rng::with_seed(3);
    let mut read = 0;
    for _ in 0..20_000 {
        let text = String::from_iter((0..random.usize(1..8)).map(|_| random.choice(pieces).unwrap()));
        read += usize::from(ranges(&text, random.choice(["", "1"]).unwrap()).is_ok_and(|ranges| !ranges.is_empty()));
    }
    assert!(read > 100, "{read}");
}
