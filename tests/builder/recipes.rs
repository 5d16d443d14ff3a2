//! What recipes mean, and what is said of wrong ones.

use kimg_tests::assert_has;
use kimg_tests::project::Project;

#[test]
fn later_recipes_replace_drop_and_set_variables() {
    let project = Project::new(
        "extends = ['lib/parent.toml']
        drop = ['/dropped']
        vars.version = '2'
        file = [{ path = '/replaced', text = 'child' }, { path = '/etc/tree/a', text = 'child' }]",
    );
    project.write("lib/tree/a", "parent");
    project.write("lib/tree/b", "parent");
    project.write(
        "lib/parent.toml",
        "vars.version = '1'
        file = [
            { path = '/replaced', text = 'parent' },
            { path = '/dropped', text = '' },
            { path = '/v${version}', text = '${version}' },
            { path = '/etc/tree', source = 'tree' },
        ]",
    );
    let paths: Vec<_> = project.build().into_keys().collect();
    assert_eq!(paths, ["/", "/etc", "/etc/tree", "/etc/tree/a", "/etc/tree/b", "/replaced", "/v2"]);
    let texts = ["/replaced", "/etc/tree/a", "/etc/tree/b", "/v2"].map(|it| project.image_file(it));
    assert_eq!(texts, ["child", "child", "parent", "${version}"]);
}

#[test]
fn remove_spares_exceptions_and_what_later_recipes_add() {
    let project =
        Project::new("extends = ['parent.toml']\nfile = [{ path = '/doc/own', text = '' }]");
    project.write(
        "parent.toml",
        "remove = ['/doc/**', '!/doc/*/licence']\nfile = [{ path = '/doc', source = 'doc' }]",
    );
    project.shell("mkdir -p doc/a doc/b; touch doc/a/licence doc/a/manual doc/b/manual");
    let paths: Vec<_> = project.build().into_keys().collect();
    assert_eq!(paths, ["/", "/doc", "/doc/a", "/doc/a/licence", "/doc/own"]);
}

#[test]
fn users_keep_their_ids_when_others_are_added() {
    let app = "[[user]]\nname = 'app'\ngroups = ['video']
        [[file]]\npath = '/srv/data'\nfolder = true\nowner = 'app'\nmode = '0750'";
    let project = Project::new(app);
    let image = project.build();
    let uid = &image["/srv/data"]["uid"];
    assert_eq!((&image["/home/app"]["uid"], &image["/srv/data"]["mode"]), (uid, &"0750".into()));
    project.set_recipe(&format!("[[user]]\nname = 'aaa'\n{app}"));
    project.build();
    assert_has(&project.image_file("/etc/passwd"), &format!("app:x:{uid}:{uid}::/home/app:"));
    assert_has(&project.image_file("/etc/group"), ":app");
}

#[test]
fn mistakes_get_a_place_a_cause_and_a_next_step() {
    for (entries, line, cause) in [
        ("[debian]\npakages = []", 4, "did you mean `packages`?"),
        ("[[file]]\npath = '/a'\ntxt = ''", 5, "did you mean `text`?"),
        ("[[file]]\npath = '/a'", 3, "needs one of `url`"),
        ("[[file]]\npath = 'a'\ntext = ''", 4, "must start with /"),
        ("[[file]]\npath = '/a'\ntext = ''\nmode = 755", 6, "like \"0755\""),
        ("[[file]]\npath = '/a'\nsource = 'absent'", 3, "cannot take in absent"),
        ("[[file]]\npath = '/a'\ntext = ''\nowner = 'nobody'", 3, "no account `nobody`"),
        ("[[file]]\npath = '/a'\nurl = 'http://me:secret@127.0.0.1/a'", 5, "holds a login"),
        ("vars.version = '1'\n[[file]]\npath = '/${verison}'\ntext = ''", 5, "`${version}`"),
        ("extends = ['kimg:labs']", 3, "did you mean `kimg:lab`?"),
        ("extends = ['kimg:lab']\ndrop = ['openssh-sever']", 4, "did you mean `openssh-server`?"),
        ("[debian]\npackages = ['--allow-unauthenticated']", 4, "is not a package"),
        ("[services]\nenable = ['absent']", 4, "no unit absent.service"),
        ("extends = ['kimg:lab']\nvars.kubernets = '1.33.4'", 4, "did you mean `kubernetes`?"),
        ("vars.a = '${a}'\narch = '${a}'", 4, "refers to itself"),
        ("[services]\ndisable = ['absent']", 4, "no unit absent.service"),
        (
            "[[file]]\npath = '/a/b'\ntext = ''\n[[file]]\npath = '/a/'\ntext = ''",
            6,
            "the folder /a",
        ),
        ("[[file]]\npath = '/a '\ntext = ''", 3, "ends with a space"),
        ("kernel.cmdline = 'a\u{a0}b'", 3, "not ASCII"),
        ("arch = 'amd46'", 3, "did you mean `amd64`?"),
        ("arch = “amd64”", 3, "`“` is U+201C"),
        ("[[file]\n", 3, "expected `]`"),
    ] {
        Project::new(entries).refuse("build", &[&format!("recipe.toml:{line}:"), cause]);
    }
}

#[test]
fn an_extends_cycle_is_spelled_out() {
    let project = Project::new("extends = ['a.toml']");
    project.write("a.toml", "extends = ['b.toml']");
    project.write("b.toml", "\nextends = ['./a.toml']");
    project.refuse("build", &["a.toml → b.toml → a.toml", "b.toml:2:"]);
}

#[test]
fn a_clash_names_both_inputs() {
    let entries = "[[archive]]\nsource = 'a.tar'\n[[file]]\npath = '/tool'\ntext = 'mine'";
    let project = Project::new(entries);
    project.shell("echo theirs > tool; tar -cf a.tar tool");
    let parts = ["/tool comes from both archive a.tar and file /tool", "toml:3:", "toml:5:"];
    project.refuse("build", &parts);
    project.set_recipe(&format!("{entries}\nreplace = true"));
    project.build();
    assert_eq!(project.image_file("/tool"), "mine");
}

#[test]
fn a_recipe_saved_on_windows_means_the_same() {
    let project = Project::new("[[file]]\npath = '/a'\ntext = '''\none\ntwo\n'''");
    let meaning = project.run("check recipe.toml --json");
    assert_has(&meaning, r#""text": "one\ntwo\n""#);
    project.write(
        "saved.toml",
        format!("\u{feff}{}", project.read("recipe.toml").replace('\n', "\r\n")),
    );
    assert_eq!(project.run("check saved.toml --json"), meaning);
}

#[test]
fn init_writes_valid_files_and_overwrites_none() {
    let project = Project::new("");
    project.run("init new --from base");
    assert_has(&project.read("new/recipe.toml"), "kimg:base");
    assert_has(&project.run("check new/recipe.toml"), "a valid recipe");
    assert_has(&project.run("check new/cluster.toml"), "a valid cluster file");
    project.refuse("init new", &["new/recipe.toml already exists"]);
}

#[test]
fn inspect_and_diff_tell_what_came_from_where() {
    let project =
        Project::new("file = [{ path = '/a', text = 'one' }, { path = '/b', text = '' }]");
    project.run("build -o before");
    assert_has(&project.run("inspect recipe.toml /a"), "from file /a at recipe.toml:3");
    assert_has(&project.run("inspect recipe.toml"), "3 B       1  file /a");
    project.set_recipe("file = [{ path = '/a', text = 'two' }, { path = '/c', link = 'a' }]");
    project.run("build -o after");
    let changes = project.run("diff before after");
    ["~ /a ", "- /b ", "+ /c  0777 0:0 link to a"].iter().for_each(|it| assert_has(&changes, it));
    assert_eq!(project.run("diff after after"), "");
}

#[test]
fn only_an_image_with_a_kernel_becomes_a_disk() {
    Project::new("").refuse("build --format raw", &["it has no kernel", "extend `kimg:base`"]);
}

#[test]
fn folders_of_several_recipes_join() {
    let project =
        Project::new("extends = ['parent.toml']\nfile = [{ path = '/etc', source = 'b' }]");
    project.write("parent.toml", "remove = ['/lib/gone']\nfile = [{ path = '/etc', source = 'a' }, { path = '/usr/lib', source = 'a' }]");
    project.shell("mkdir a b; touch a/gone b/own");
    let paths: Vec<_> = project.build().into_keys().collect();
    assert_eq!(paths, ["/", "/etc", "/etc/gone", "/etc/own", "/usr", "/usr/lib"]);
}

#[test]
fn bash_reads_the_completions_and_each_command_has_a_man_page() {
    let project = Project::new("");
    project.write("completions", project.run("completions bash"));
    let ask = "set +u; . ./completions; COMP_WORDS=(kimg cluster upg) COMP_CWORD=2; _kimg kimg upg cluster; echo $COMPREPLY";
    assert_eq!(project.shell(ask), "upgrade");
    project.run("man pages");
    assert!(project.read("pages/kimg-cluster-upgrade.1").contains("rollback"));
}
